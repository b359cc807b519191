"""A compiled graph is a value: it can be printed, saved, loaded, and built for an absent device."""

import contextlib
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from described import h100, toolchain
from support import assert_same, counting, present, whole
from torch import nn

import slang_inductor as si
from slang_inductor import ahead_of_time
from slang_inductor.program import saving, steps, text
from slang_inductor.program.model import Program
from slang_inductor.runtime import devices
from slang_inductor.runtime.graph import Graph
from slang_inductor.runtime.observer import Observer, observing
from slang_inductor.tuning import variants


@contextlib.contextmanager
def programs_run():
    class Watcher(Observer):
        def graph(self, graph):
            found.append(graph.program)

    found = []
    with observing(Watcher()):
        yield found


def reloaded(program, **constants):
    loaded = saving.loads(saving.dumps(program), Program)
    assert loaded == program
    return Graph(loaded, constants).function()


def sorted_scores(x, weight):
    scores = (x @ weight).clamp(min=float("-inf")).t()
    values, places = torch.cat([scores, scores * -0.0]).sort(dim=1, stable=True)
    x.mul_(2)
    return values.cumsum(0), places[1:] + x.shape[0] // 2


@pytest.mark.quick
def test_a_loaded_program_gives_the_same_results(target):
    args = whole(6, 8), whole(8, 5)
    with programs_run() as programs:
        expected = target.compile(sorted_scores)(*(theirs := target.copy(args)))
    with target.launching():
        actual = reloaded(*programs)([*(ours := target.copy(args))])
    assert_same((actual, ours), (expected, theirs), exact=True)


def test_a_loaded_program_follows_its_symbolic_sizes(target):
    def fn(x):
        return x.sort().values.sum(0) / x.shape[0], x[x > 0] * 2

    with (
        programs_run() as programs,
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
    ):
        target.compile(fn, dynamic=True)(whole(6, 8).to(target.device))
    x = whole(11, 5).to(target.device)
    with target.launching():
        assert_same(reloaded(*programs)([11, 5, x]), fn(x))


def test_a_loaded_program_is_given_its_constants(cpu):
    with programs_run() as programs:
        cpu.compile(lambda x: x * torch.tensor([*range(20)]))(torch.ones(20))
    [constant] = programs[0].constants
    [result] = reloaded(*programs, **{constant.name: torch.full((20,), 3)})([torch.ones(20)])
    assert result.tolist() == [3] * 20


def test_the_wrapper_is_thin_and_each_kernel_is_generated_once(target, uncached, monkeypatch):
    generated, generate = [], variants.generate
    monkeypatch.setattr(variants, "generate", lambda *a: generated.append(a[0]) or generate(*a))
    call = target.compile(lambda x: (x.tanh() + 0.375).kthvalue(2).values.sum())
    _, [module] = torch._inductor.utils.run_and_get_code(call, whole(6, 8).to(target.device))
    code = [line for line in module.splitlines() if line and not line.startswith("#")]
    assert len(code) == 3 and code[-1] == "call = slang_graph.function()"
    assert len(generated) == len({*generated}) == 2


def test_control_flow_runs_only_in_inductors_module(target):
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    with programs_run() as programs:
        target.check(fn, torch.ones(9), fallbacks=["cond", "switch"])
    with pytest.raises(si.SlangError, match="runs only under torch"):
        reloaded(programs[0])


@pytest.mark.parametrize(
    "step",
    [
        steps.Assign("x = print('ran'); y", 1),
        steps.Perform(steps.TorchCall("os.system", ("true",))),
        steps.Perform(steps.Formula("eval", ("1",))),
    ],
)
def test_nothing_in_a_saved_program_is_code(step):
    with pytest.raises(si.SlangError, match="The program"):
        text.statement(step)


@pytest.mark.parametrize("saved", ["", "[]", '{"is": "Popen"}', '{"is": "Program"}'])
def test_what_is_no_program_is_refused(saved):
    with pytest.raises(si.SlangError, match="not a"):
        saving.loads(saved, Program)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(96, 64), nn.LayerNorm(64)
        self.qkv, self.up, self.down = nn.Linear(64, 192), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        logits = F.linear(x + self.down(F.gelu(self.up(x))), self.embed.weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


@pytest.mark.parametrize(("name", "magic"), [("cuda", b"\x7fELF"), ("vulkan", b"\x03\x02\x23\x07")])
def test_a_training_step_compiles_for_an_absent_h100(monkeypatch, name, magic):
    device, tokens = h100(name), torch.randint(96, (2, 64))
    toolchain(device)
    monkeypatch.setattr(devices, "open_device", None)
    with counting() as counted:
        programs = ahead_of_time.programs(Block().bfloat16(), [tokens], device)
        binaries = {s: b for each in programs for s, b in ahead_of_time.binaries(each).items()}
    assert [each.kind for each in programs] == ["forward", "backward"] and not counted["launches"]
    assert not any(each.foreign_code for each in programs)
    assert len(binaries) > 10 and all(each.startswith(magic) for each in binaries.values())
    to_aten = {fallback.op for each in programs for fallback in each.fallbacks}
    in_fragments = any("Cooperative<BFloat16" in shader.source for shader in binaries)
    assert in_fragments == (not to_aten) == (name == "vulkan")


def test_a_program_refuses_a_device_that_lacks_what_it_counts_on(vulkan, monkeypatch):
    with programs_run() as programs:
        vulkan.compile(torch.cos)(x := torch.ones(9, device=vulkan.device))
    poorer = dataclasses.replace(vulkan.runtime.description, has_float64=False)
    monkeypatch.setattr(vulkan.runtime, "description", poorer)
    with pytest.raises(si.SlangError, match="counts on has_float64"):
        reloaded(*programs)([x])


@pytest.mark.parametrize("name", ["cuda", "vulkan-cuda"])
def test_the_saved_descriptions_are_those_of_the_card(name):
    found = present(name).runtime.description
    saved = h100(found.target)
    if found.name.split()[1] not in ("H100", "H200"):  # They differ only in their memory.
        pytest.skip("this is another card")
    assert dataclasses.replace(found, name=saved.name) == saved


def test_a_kernel_is_named_after_the_ops_that_it_runs(vulkan):
    def fn(x, weight, bias):
        return F.linear(x * 3, weight, bias).relu()

    args = whole(20, 24).requires_grad_(), whole(16, 24), whole(16)
    forward = vulkan.check(fn, *args).graphs[0]
    assert [each.name for each in forward.kernels] == ["slang_mul", "slang_addmm_relu_le"]
