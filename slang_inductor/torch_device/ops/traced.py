"""The ops that are lowered as in a compiled graph: reductions, products, indexing and layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from slang_inductor.lowering.ops.sorting import experts
from slang_inductor.torch_device import dispatch, fallback, layouts
from slang_inductor.torch_device.dispatch import Declined, OpKernel
from slang_inductor.torch_device.kernels import lowered, maps
from slang_inductor.torch_device.kernels.lowered import Lowered
from slang_inductor.torch_device.kernels.signatures import OpSignature, signature_of

_REDUCTIONS = """sum mean prod amax amin aminmax max min argmax argmin any all var std var_mean
    std_mean linalg_vector_norm cumsum cumprod logcumsumexp _softmax _log_softmax _safe_softmax
    _softmax_backward_data _log_softmax_backward_data isin"""
_SORTS = "sort topk histc"
_PRODUCTS = "mm bmm addmm baddbmm mv dot convolution convolution_backward"
_INDEXING = """index _unsafe_index index_select gather index_put index_put_ index_copy index_copy_
    index_add index_add_ index_fill index_fill_ scatter scatter_ scatter_add scatter_add_
    embedding_dense_backward tril tril_ triu triu_ flip roll"""
_LAYERS = """native_layer_norm native_layer_norm_backward native_batch_norm
    native_batch_norm_backward native_group_norm native_group_norm_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward
    avg_pool3d avg_pool3d_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward
    reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d glu glu_backward _prelu_kernel _prelu_kernel_backward"""
_GATHERS = """grid_sampler_2d grid_sampler_3d _embedding_bag upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d"""
_GATHERS += "".join(f" {name}_backward" for name in _GATHERS.split())
_GATHERS += " _embedding_bag_forward_only _embedding_bag_per_sample_weights_backward"
_LOSSES = """nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward mse_loss
    mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward"""
_RARE_POINTWISE = """asinh acosh atanh lgamma digamma hypot logaddexp logaddexp2 xlogy logit
    logit_backward frac sinc fmax fmin heaviside nan_to_num isposinf isneginf bitwise_left_shift
    bitwise_right_shift __lshift__ __rshift__ threshold hardtanh hardtanh_backward hardswish
    hardswish_backward hardsigmoid hardsigmoid_backward leaky_relu leaky_relu_backward elu
    elu_backward softplus softplus_backward mish mish_backward log_sigmoid_backward softshrink
    hardshrink"""
# An argument that keeps changing, such as a momentum on a schedule, would be lowered for ever.
_MOST_SIGNATURES, _MOST_FOR_A_SIGNATURE = 512, 16


class TracedOp:
    def __init__(self, op: OpOverload) -> None:
        self._op, self._in_place = op, dispatch.is_in_place(op)
        self._takes_cpu_tensors = op.overloadpacket.__name__ in fallback.TAKING_CPU_TENSORS
        self._known: dict[str, list[Lowered]] = {}
        self._calls: dict[object, tuple[Lowered, list[int]]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        key: list[object] = [torch.get_default_dtype(), torch._C._get_deterministic_algorithms()]
        key += kwargs
        if not _describe((*args, *kwargs.values()), tensors, key):
            return self._with_tensors_moved(args, kwargs)
        if self._in_place and any(layouts.share_storage(args[0], each) for each in tensors[1:]):
            raise Declined("it reads the tensor that it writes")
        if (call := self._calls.get(frozen := tuple(key))) is None:
            if not all(each.numel() for each in tensors):
                return fallback.run(self._op, args, kwargs, self._reason_if_large(tensors))
            call = self._find(args, kwargs, tensors)
            maps.remember(self._calls, frozen, call)
        found, numbers = call
        if found.reason:
            raise Declined(found.reason)
        results = iter(found.function([*numbers, *tensors]))
        if self._in_place:
            return args[0]
        every = [next(results) if is_present else None for is_present in found.present]
        return every[0] if len(every) == 1 else tuple(every)

    @staticmethod
    def _reason_if_large(tensors: Sequence[Tensor]) -> str | None:
        return "one of its tensors is empty" if any(each.numel() for each in tensors) else None

    def _with_tensors_moved(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def moved(tensor: Tensor) -> Tensor:
            may_move = tensor.is_cpu and (self._takes_cpu_tensors or not tensor.dim())
            if not layouts.is_ours(tensor) and (not may_move or tensor is args[0]):
                raise layouts.mixed_devices(self._op, tensor)
            return tensor.to(layouts.DEVICE)

        args, kwargs = torch.utils._pytree.tree_map_only(Tensor, moved, (args, kwargs))
        return self(*args, **kwargs)

    def _find(
        self, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Tensor]
    ) -> tuple[Lowered, list[int]]:
        if not layouts.kernels_take(*(each.dtype for each in tensors)):
            raise Declined("kernels do not handle its dtypes")
        if self._in_place and not all(args[0].stride()):
            raise Declined("it writes a tensor whose elements repeat")
        signature, numbers = signature_of(args, kwargs)
        settings = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
        name = repr((self._op.name(), signature, settings))
        if name not in self._known:
            if len(self._known) >= _MOST_SIGNATURES:
                raise Declined("it has met too many kinds of arguments")
            self._known[name] = lowered.load(name)
        known = self._known[name]
        found = next((each for each in known if each.serves(numbers)), None)
        return found or self._lower(name, signature, numbers), numbers

    def _lower(self, name: str, signature: OpSignature, numbers: list[int]) -> Lowered:
        from slang_inductor.torch_device.kernels import tracing

        known = self._known[name]
        if tracing.is_compiling_here():
            raise Declined("")
        if len(known) >= _MOST_FOR_A_SIGNATURE and any(not each.reason for each in known):
            raise Declined("its lowering differs for too many sizes")
        known.append(tracing.lower(self._op, signature, numbers))
        lowered.store(name, known)
        return known[-1]


def _describe(values: Sequence[Any], tensors: list[Tensor], key: list[object]) -> bool:
    """Adds to both lists. Returns whether all tensors are on the device."""
    for value in values:
        if isinstance(value, Tensor):
            if value.device != layouts.DEVICE:
                return False
            tensors.append(value)
            key.append((value.shape, value.stride(), value.dtype))
        elif type(value) in (list, tuple):
            if value and type(value[0]) is int:  # By its schema, so are the others.
                key.append((*value,))
                continue
            key.append(len(value))
            if not _describe(value, tensors, key):
                return False
        else:
            key.append(repr(value))  # As numbers, 1 and True are equal, and so are both zeros.
    return True


def _into_results(op: OpOverload, functional: OpOverload) -> OpKernel:
    """For an overload with `out=`."""
    names = dispatch.result_names(op)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(name) for name in names]
        made = functional(*args, **kwargs)
        results = made if isinstance(made, tuple) else (made,)
        for target, result in zip(targets, results, strict=True):
            if result is None or not layouts.is_ours(target) or target.dtype is not result.dtype:
                raise Declined("its `out` has another dtype than its result")
        for target, result in zip(targets, results, strict=True):
            layouts.resize_result(target, result.shape, result.stride())
            target.copy_(result)
        return tuple(targets) if isinstance(made, tuple) else targets[0]

    return kernel


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in op._schema.arguments if not each.is_out]


def _kernels(name: str) -> dict[OpOverload, OpKernel]:
    every = [*dispatch.overloads(name)]
    kernels: dict[OpOverload, OpKernel] = {
        op: TracedOp(op) for op in every if not dispatch.result_names(op)
    }
    for functional in [*kernels] if name not in fallback.UNDECLARED_WRITES else ():
        for op in every:
            if dispatch.result_names(op) and _parameters(op) == _parameters(functional):
                kernels[op] = _into_results(op, functional)
    return kernels


def _in_place(functional: OpOverload) -> OpKernel:
    def kernel(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = functional(x, *args, **kwargs)
        if (result.shape, result.dtype) != (x.shape, x.dtype):
            raise Declined("its result does not fit its first argument")
        return x.copy_(result)

    return kernel


def _index_put(x: Tensor, indices: Any, values: Tensor, adds: bool = False, *_: bool) -> Tensor:
    return torch.ops.aten.index_put_.default(x, indices, values, adds)


def _grouped_mm(
    first: Tensor, second: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if not (experts.is_covered(first, bias, out_dtype) and first.numel() and second.numel()):
        raise Declined("kernels take float32, float16 and bfloat16 operands that are not empty")
    experts.check_operands(first, second, offs)
    return _grouped(first, second, offs)


_grouped = TracedOp(experts.grouped_op)
_NAMES = " ".join(
    (_REDUCTIONS, _SORTS, _PRODUCTS, _INDEXING, _LAYERS, _GATHERS, _LOSSES, _RARE_POINTWISE)
).split()
KERNELS: dict[OpOverload, OpKernel] = {
    **{op: kernel for name in _NAMES for op, kernel in _kernels(name).items()},
    **{
        op: _in_place(functional)
        for name in _RARE_POINTWISE.split()
        for op in dispatch.overloads(f"{name}_")
        for functional in dispatch.overloads(name)
        if _parameters(op) == _parameters(functional) and not dispatch.result_names(functional)
    },
    torch.ops.aten._index_put_impl_.default: _index_put,
}
KERNELS[torch.ops.aten._grouped_mm.default] = _grouped_mm
