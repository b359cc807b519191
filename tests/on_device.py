"""What the tests of the slang device share."""

import contextlib

import torch
from support import DEVICE_TARGET, Target, assert_same, counting, outcome
from torch.utils import _pytree as pytree

SLANG, CPU = Target(DEVICE_TARGET, "slang"), Target("cpu", "cpu")


def to_cpu(tree):
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)


@contextlib.contextmanager
def staying_on_the_device():
    """Fails unless our kernels run, and no op goes to the CPU."""
    with counting() as counted:
        yield counted
    assert counted["launches"] and not counted["cpu_fallbacks"]


def check(fn, *args, ours=None, exact=False):
    """Compares results, arguments and gradients with those on the CPU."""
    expected, moved = outcome(fn, CPU.copy(args)), SLANG.copy(args)
    with staying_on_the_device():
        actual = outcome(ours or fn, moved)
    assert_same(to_cpu(actual), expected, exact)


def compiled(fn, **how):
    return torch.compile(fn, backend="slang", fullgraph=True, **how)


def bus_bytes(counted):
    return counted["bytes_to_device"] + counted["bytes_from_device"]
