"""A small tensor subclass of the kind that Dynamo traces, as torchao's quantised weights are."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

aten = torch.ops.aten


class Doubled(torch.Tensor):
    """Stands for twice the tensor that it wraps."""

    def __new__(cls, half_of):
        like = {"dtype": half_of.dtype, "device": half_of.device, "strides": half_of.stride()}
        return torch.Tensor._make_wrapper_subclass(cls, half_of.shape, **like)

    def __init__(self, half_of):
        self.half_of = half_of

    def __repr__(self):
        return f"Doubled({self.half_of})"

    def __tensor_flatten__(self):
        return ["half_of"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Doubled(parts["half_of"])

    @classmethod
    def __torch_dispatch__(cls, op, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten.detach.default:
            return return_and_correct_aliasing(op, args, kwargs, cls(args[0].half_of.detach()))
        if op is aten.copy_.default:
            args[0].half_of.copy_(args[1] / 2)
            return args[0]
        args, kwargs = pytree.tree_map_only(cls, lambda each: each.half_of * 2, (args, kwargs))
        return op(*args, **kwargs)
