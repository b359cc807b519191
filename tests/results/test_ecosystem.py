"""What users bring beside a model: processes, collectives, and kernels of other compilers."""

import errno
import textwrap
from pathlib import Path

import torch
from support import present, run_python

DISTRIBUTED = """
    import copy, torch, torch.distributed as dist, slang_inductor as si
    from torch.distributed import _functional_collectives as collectives

    dist.init_process_group("gloo")
    torch.manual_seed(0)

    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).softmax(-1) * x

    model, inputs = Model(8, 8), torch.randn(2, 5, 8)
    model(inputs).sin().sum().div(2).backward()

    def reduced(x):
        return collectives.all_reduce(x.cos(), "sum", dist.group.WORLD) * 2

    for target in ("cpu", "vulkan"):
        torch.compiler.reset()
        how = {"backend": "slang", "options": {"target": target}}
        twin, x = copy.deepcopy(model), inputs[dist.get_rank()]
        twin.zero_grad()
        before = si.counters()["launches"]
        parallel = torch.nn.parallel.DistributedDataParallel(twin)
        torch.compile(parallel, **how)(x).sin().sum().backward()
        between = si.counters()["launches"]
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (twin, model)))
        total = torch.compile(reduced, fullgraph=True, **how)(x)
        torch.testing.assert_close(total, inputs.cos().sum(0) * 2)
        assert before < between < si.counters()["launches"]
    print("rank passed")
    dist.destroy_process_group()
"""


def test_data_parallel_training_and_collectives_share_one_cache(cpu, tmp_path):
    present("vulkan")
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(DISTRIBUTED))
    flags = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    output = run_python("-m", "torch.distributed.run", *flags, str(script), GLOO_SOCKET_IFNAME="lo")
    assert output.count("rank passed") == 2


def test_forked_loader_workers_beside_a_compiled_step(target):
    compiled, data = target.compile(lambda x: x.tanh().sum(1)), torch.randn(8, 6)
    compiled(target.copy(data[:4]))
    loader = torch.utils.data.DataLoader(data, 4, num_workers=2, multiprocessing_context="fork")
    with target.proving():
        sums = [compiled(batch.to(target.device)).cpu() for batch in loader]
    torch.testing.assert_close(torch.cat(sums), data.tanh().sum(1))


FORKED = """
    import torch, slang_inductor as si

    known = torch.compile(lambda x: x.tanh() * 3, backend="slang")
    new = torch.compile(lambda x: x.atan() * 7, backend="slang")
    data = torch.randn(2, 40000)
    known(data[0])

    def collate(batch):
        before = si.counters()["launches"]
        return new(known(batch[0])), si.counters()["launches"] - before

    how = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    results, launches = zip(*torch.utils.data.DataLoader(data, collate_fn=collate, **how))
    torch.testing.assert_close(torch.stack(results), (data.tanh() * 3).atan() * 7)
    print("launches", launches)
"""


def test_a_forked_worker_runs_and_compiles_on_the_cpu(cpu):
    # Dynamo cannot compile in the child of a process that has started CUDA.
    assert "launches (2, 2)" in run_python("-c", FORKED, CUDA_VISIBLE_DEVICES="")


def test_a_compiled_function_outlives_a_reset(target):
    compiled, x = target.compile(lambda x: x.exp().sum(0)), torch.randn(4, 5, requires_grad=True)
    own = target.copy(x)
    pending = compiled(own)
    torch.compiler.reset()
    pending.sum().backward()
    torch.testing.assert_close(own.grad, own.detach().exp())
    target.check(lambda x: x.exp().sum(0), x, compiled=compiled)


def test_a_full_cache_folder_costs_a_warning_and_leaves_nothing(cpu, tmp_path, monkeypatch, caplog):
    write_bytes = Path.write_bytes

    def write_half(path, content):
        if not path.is_relative_to(tmp_path):
            return write_bytes(path, content)
        write_bytes(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("SLANG_INDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "write_bytes", write_half)
    cpu.check(lambda x: x.cos() * 31.5, torch.randn(9))
    assert "No space left" in caplog.text and not any(p.is_file() for p in tmp_path.rglob("*"))


def test_a_users_triton_kernel_runs_between_ours(cuda):
    import triton
    import triton.language as tl

    @triton.jit
    def double(source, result, size: tl.constexpr):
        at = tl.arange(0, size)
        tl.store(result + at, tl.load(source + at) * 2)

    def fn(x):
        result = torch.empty_like(x)
        double[(1,)](x.sin(), result, size=64)
        return result.cos()

    assert len(cuda.check(fn, torch.randn(64), fallbacks=[""]).kernels) == 2
