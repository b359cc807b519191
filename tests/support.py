"""What the tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import slang_inductor as si
from slang_inductor.commands.doctor import examine
from slang_inductor.options import GRAPHICS_APIS
from slang_inductor.report.collect import Collector
from slang_inductor.runtime.observer import observing

ROOT = Path(__file__).parent.parent
# A process has one slang device. With "d3d12" here, its tests run on Direct3D.
DEVICE_TARGET = os.environ.get("DEVICE_TARGET", "vulkan")
CACHE_VARIABLES = ("SLANG_INDUCTOR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
VALIDATION_LOG = "VK_KHRONOS_VALIDATION_LOG_FILENAME"
NAN, INF = float("nan"), float("inf")
TOLERANCES = {
    torch.float64: (1e-9, 1e-10),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-2),
}


@dataclass(frozen=True)
class Target:
    name: str
    device: str

    @property
    def runtime(self):
        return examine(self.name, self.device).device

    @property
    def copies(self):
        """Whether kernels run in memory of the device's own."""
        return self.name in GRAPHICS_APIS

    @property
    def limits(self):
        """Defines for Slang with pointers or 64-bit atomics, which Direct3D is tested to refuse."""
        return {"FLOOR": 1} if self.name == "d3d12" else {}

    def sums_left(self, dtype):
        """The ops that go to ATen for want of an atomic add."""
        is_ours = dtype is not torch.float64 or self.runtime.description.adds_doubles
        return [] if is_ours else ["index_put", "scatter"]

    def compile(self, fn, *, dynamic=False, fullgraph=True, **options):
        options = {"target": self.name, **options}
        return torch.compile(
            fn, backend="slang", dynamic=dynamic, fullgraph=fullgraph, options=options
        )

    def load(self, source, **keywords):
        return si.load_source(source, target=self.name, **keywords)

    @contextlib.contextmanager
    def launching(self):
        """For calls outside a graph. Fails unless a kernel runs, on this target."""
        with counting() as counted:
            yield counted
        assert counted["launches"] and bool(counted["submits"]) == self.copies

    @contextlib.contextmanager
    def proving(self, fallbacks=()):
        """Fails unless our kernels run, and only ops named in part by `fallbacks` go to ATen."""
        with observing(Collector()) as collector, counting() as counted:
            yield collector.report
        assert counted["launches"] and self.name in {
            each.target for each in collector.report.kernels
        }
        fell_back = {each.op for each in collector.report.fallbacks}
        assert not {op for op in fell_back if not any(part in op for part in fallbacks)}

    def run(self, fn, *args, fallbacks=(), **how):
        with self.proving(fallbacks):
            return self.compile(fn, **how)(*args)

    def copy(self, tree):
        """Equal tensors on this device, with the same strides, offsets and aliasing."""
        storages = {}

        def one(tensor):
            source = tensor.untyped_storage()
            if source not in storages:
                whole = torch.empty(0, dtype=torch.uint8, device=source.device).set_(source)
                storages[source] = whole.to(self.device, copy=True).untyped_storage()
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            new = torch.empty(0, dtype=tensor.dtype, device=self.device).set_(
                storages[source], *layout
            )
            return new.requires_grad_(tensor.requires_grad)

        copies = {id(leaf): one(leaf) for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)}
        return pytree.tree_map(lambda leaf: copies.get(id(leaf), leaf), tree)

    def check(self, fn, *args, exact=False, fallbacks=(), compiled=None, **how):
        """Compares results, arguments and gradients with eager's. Returns the report."""
        expected = outcome(fn, self.copy(args))
        with self.proving(fallbacks) as report:
            actual = outcome(compiled or self.compile(fn, **how), self.copy(args))
        assert_same(actual, expected, exact)
        return report


TARGETS = {
    "cpu": Target("cpu", "cpu"),
    "vulkan": Target("vulkan", "cpu"),
    "cuda": Target("cuda", "cuda"),
    "vulkan-cuda": Target("vulkan", "cuda"),
}
# Elsewhere its cases would only skip.
if sys.platform == "win32" or "SLANG_INDUCTOR_D3D12_STAND_IN" in os.environ:
    TARGETS["d3d12"] = Target("d3d12", "cpu")


def absent(what, reason):
    required = what in os.environ.get("REQUIRED_TARGETS", "").split(",")
    (pytest.fail if required else pytest.skip)(f"{what}: {reason}")


def present(name):
    target = TARGETS[name]
    if problem := examine(target.name, target.device).problem:
        absent(name, problem)
    return target


def outcome(fn, args):
    result = fn(*args)
    tensors = [leaf for leaf in pytree.tree_leaves(args) if torch.is_tensor(leaf)]
    outputs = [each for each in pytree.tree_leaves(result) if getattr(each, "requires_grad", False)]
    # Unequal weights, or a gradient that is put in the wrong place would not show.
    weights = [
        torch.arange(each.numel(), device=each.device).remainder(5).sub(1).view(each.shape).to(each)
        for each in outputs
    ]
    torch.autograd.backward(outputs, weights)
    storages = [
        each.detach().as_strided([each.untyped_storage().nbytes() // each.itemsize], [1], 0)
        for each in tensors
    ]
    return {"result": result, "arguments": storages, "gradients": [each.grad for each in tensors]}


def assert_same(actual, expected, exact=False):
    """`exact` also tells the two zeros apart."""
    assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
    for (path, got), wanted in zip(
        pytree.tree_leaves_with_path(actual), pytree.tree_leaves(expected), strict=True
    ):
        where = pytree.keystr(path)
        if not torch.is_tensor(wanted):
            assert got == wanted, where
            continue
        rtol, atol = (0, 0) if exact else TOLERANCES.get(wanted.dtype.to_real(), (0, 0))
        torch.testing.assert_close(
            got,
            wanted,
            rtol=rtol,
            atol=atol,
            equal_nan=True,
            msg=lambda text, where=where: f"{where}: {text}",
        )
        if exact and wanted.is_floating_point():
            assert torch.equal(got.signbit() & (got == 0), wanted.signbit() & (wanted == 0)), where


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


def every_pair(first, second=None, dtype=None):
    first = torch.tensor(first, dtype=dtype)
    second = first if second is None else torch.tensor(second, dtype=dtype)
    return first.repeat_interleave(len(second)), second.repeat(len(first))


@contextlib.contextmanager
def counting():
    """Yields a dict that, after the block, holds how much each counter grew."""
    before, grown = si.counters(), {}
    yield grown
    grown.update({name: total - before[name] for name, total in si.counters().items()})


def run_python(*arguments, succeeds=True, **variables):
    """Runs a new interpreter, and returns all that it printed."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    environment.pop(VALIDATION_LOG)
    command = [sys.executable, *map(textwrap.dedent, arguments)]
    done = subprocess.run(
        command,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=300,
    )
    assert (done.returncode == 0) == succeeds and "Validation" not in done.stdout, done.stdout
    return done.stdout
