"""Slang that reads shared `DiffTensor`s, here and under SlangPy: `python -m bench.networks`.

Both run the same text through torch's autograd. A time is a forward and a backward, and memory is
torch's peak beyond the inputs, the result and the gradients of both. An argument, such as
`gathers`, selects the cases whose titles have it.
"""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import slang_inductor as si
from bench.harness import timing

_SAMPLES = 2**21
_SLANG = """
import slangpy;

[Differentiable]
float[M] layer<let N : int, let M : int>(DiffTensor<float, 2> weights, float x[N], float floor)
{
    float y[M];
    [MaxIters(M)] for (int row = 0; row < M; row++)
    {
        var sum = weights[row, N];
        [ForceUnroll] for (int column = 0; column < N; column++)
            sum += weights[row, column] * x[column];
        y[row] = max(sum, floor * sum);
    }
    return y;
}

[Differentiable]
float[3] network(DiffTensor<float, 2> a, DiffTensor<float, 2> b, DiffTensor<float, 2> c,
                 DiffTensor<float, 2> d, no_diff float uv[2])
{
    let hidden = layer<32, 32>(c, layer<32, 32>(b, layer<2, 32>(a, uv, 0.1), 0.1), 0.1);
    return layer<32, 3>(d, hidden, 1);
}

[Differentiable]
float gather(DiffTensor<float, 1> table, int4 at)
{
    return table[at.x] * table[at.y] + table[at.z] * table[at.w];
}
"""

Step = Callable[[], list[Tensor]]


def network_twin(*arguments: Tensor) -> Tensor:
    *layers, x = arguments
    for each in layers:
        x = torch.addmm(each[:, -1], x, each[:, :-1].T)
        x = x if each is layers[-1] else torch.nn.functional.leaky_relu(x, 0.1)
    return x


def gather_twin(table: Tensor, at: Tensor) -> Tensor:
    return (table[at[:, ::2]] * table[at[:, 1::2]]).sum(1)


def cases(samples: int, device: str) -> dict[str, tuple[str, Callable[..., Tensor], list[Tensor]]]:
    """Each has the name of its function, its twin and its arguments."""
    torch.manual_seed(0)
    shapes = (32, 3), (32, 33), (32, 33), (3, 33)
    layers = [(torch.randn(each, device=device) / each[1] ** 0.5) for each in shapes]
    uv = torch.rand(samples, 2, device=device)
    found = {"3x32 network": ("network", network_twin, [*(x.requires_grad_() for x in layers), uv])}
    for size in (2**10, 2**22):
        table = torch.randn(size, device=device, requires_grad=True)
        at = torch.randint(size, (samples, 4), dtype=torch.int32, device=device)
        found[f"gathers from {size} floats"] = "gather", gather_twin, [table, at]
    return found


def step_of(function: Callable[..., Tensor], arguments: Sequence[Tensor], seed: Tensor) -> Step:
    def step() -> list[Tensor]:
        result = function(*arguments)
        wanted = [each for each in arguments if each.requires_grad]
        return [result.detach(), *torch.autograd.grad(result, wanted, seed)]

    return step


def checked_steps(
    functions: dict[str, Any], twin: Callable[..., Tensor], arguments: Sequence[Tensor]
) -> dict[str, Step]:
    seed = torch.rand_like(twin(*arguments))
    expected = step_of(twin, arguments, seed)()
    steps = {name: step_of(each, arguments, seed) for name, each in functions.items()}
    for name, step in steps.items():
        for found, wanted in zip(step(), expected, strict=True):
            if not (error := (found - wanted).norm() / wanted.norm()) < 1e-2:
                sys.exit(f"{name} is off by {error:.1e} of the norm.")
    return steps


def ours(name: str) -> dict[str, Any]:
    function = si.load_source(_SLANG)[name]
    compiled = torch.compile(
        lambda *x: function(*x), backend="slang", fullgraph=True, dynamic=False
    )
    return {"eager": function, "compiled": compiled}


def slangpys_module() -> Any:
    # Its native bridge to torch is an extension that must be built against the installed torch.
    os.environ["SLANGPY_ALLOW_TORCH_FALLBACK"] = "1"
    import slangpy

    device = slangpy.create_torch_device(type=slangpy.DeviceType.cuda)
    return slangpy.Module.load_from_source(device, "networks", _SLANG)


def figures(step: Step) -> str:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = sum(each.nbytes for each in step())
    extra = torch.cuda.max_memory_allocated() - before - results
    calls = max(min(int(0.05 / timing.first_call(step)), 50), 1)
    seconds = timing.burst_time(step, 3 if calls == 1 else 7, calls, wait_for_device=True)[
        "seconds"
    ]
    return f"{seconds * 1e3:.3f} ms and {extra / 1e6:.1f} MB"


def kernel_time(step: Step) -> str:
    return f"{timing.gpu_time([step], 3)[0]['seconds'] * 1e3:.3f} ms in kernels"


def main(part: str = "") -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {_SAMPLES} samples")
    rival = slangpys_module()
    for title, (name, twin, arguments) in cases(_SAMPLES, "cuda").items():
        if part not in title:
            continue
        steps = checked_steps({**ours(name), "SlangPy": getattr(rival, name)}, twin, arguments)
        for who, step in steps.items():
            print(f"{title}, {who}: {figures(step)}, {kernel_time(step)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
