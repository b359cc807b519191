"""Collectives of `torch.distributed`, which gloo runs on CPU copies of the device's tensors."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from slang_inductor.torch_device.dispatch import OpKernel, unseen_by_dynamo

_NAMES = """allreduce_ allreduce_coalesced_ broadcast_ reduce_ allgather_ _allgather_base_ gather_
    scatter_ reduce_scatter_ _reduce_scatter_base_ alltoall_ alltoall_base_ barrier"""
_library = torch.library.Library("c10d", "IMPL")


def _through_the_cpu(op: OpOverload) -> OpKernel:
    @unseen_by_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        leaves = (each for each in pytree.tree_leaves(args) if isinstance(each, Tensor))
        copies = {each: each.detach().cpu() for each in leaves}
        results = op(*pytree.tree_map_only(Tensor, copies.get, args), **kwargs)
        has_tensors = isinstance(results, tuple)
        if (work := results[-1] if has_tensors else results) is not None:
            dist.Work.unbox(work).wait()
        # The schemas do not say which tensors are written.
        for tensor, copy in copies.items():
            tensor.data.copy_(copy)
        # A work's result is its first argument.
        done: torch.futures.Future = torch.futures.Future()
        done.set_result(pytree.tree_leaves(args[0]))
        work = torch._C._distributed_c10d._create_work_from_future(done).boxed()  # type: ignore[attr-defined]
        return (args[0], work) if has_tensors else work

    return run


def install() -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _NAMES.split() if dist.is_available() else ():
            op = getattr(torch.ops.c10d, name).default
            _library.impl(op, _through_the_cpu(op), "PrivateUse1", allow_override=True)
