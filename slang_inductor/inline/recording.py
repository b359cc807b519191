"""Runs the model on one sample, and writes down what it computes.

`torch.export` would lose `detach`, `no_grad` and the lines outside a `forward`. And on real
tensors, whatever does not depend on the sample has simply been computed.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from slang_inductor.errors import ArgumentError
from slang_inductor.exporting.refusals import Refusal, error_for
from slang_inductor.inline import decompositions, ops
from slang_inductor.inline.memory import SymbolicMemory
from slang_inductor.inline.operation import Operation
from slang_inductor.inline.provenance import Onlooker, Provenance
from slang_inductor.inline.quantities import Elements, Fixed, NoSlang, Sample

aten = torch.ops.aten

_MOST_ELEMENTS = 4096
_READS_VALUES = "Python or a shape would depend on the sample's values. Use torch.where"
_RULE = "An exported function is arithmetic on one sample, with fixed sizes and no state."
_ONLY_OF_A_SHAPE = {aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like, aten.zero}
_ONLY_OF_A_SHAPE |= {aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones}
_ONLY_OF_A_SHAPE |= {aten.new_zeros}


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, Tensor)]


class _Recorder(TorchDispatchMode):
    def __init__(self, memory: SymbolicMemory, onlooker: Onlooker) -> None:
        super().__init__()
        self.memory, self._onlooker = memory, onlooker
        self.refusals: list[Refusal] = []
        self._running: list[OpOverload] = []
        """The op that the model called, and the steps of its decomposition that are under way."""
        self._detached: set[int] = set()
        self._is_followed = True
        self._provenance = Provenance("value")

    def refuse(self, what: object, why: object) -> None:
        at = self._onlooker.provenance()
        self.refusals.append(
            Refusal(f"{what}: {why}", ": ".join(filter(None, [at.place, at.text])))
        )

    def __torch_dispatch__(
        self, op: OpOverload, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not self._running:
            self._begin(args, kwargs)
        self._running.append(op)
        try:
            return self._run(op, args, kwargs or {})
        finally:
            self._running.pop()

    def _begin(self, *arguments: Any) -> None:
        self._provenance = self._onlooker.provenance()
        # Autograd does not see the derivative of a custom Function's forward, but Slang will.
        # Forward mode is off only there, and in inference mode.
        is_custom = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        self._is_followed = is_custom or torch.is_grad_enabled()
        self._detached = {
            id(each)
            for each in _tensors(arguments)
            if not (self._is_followed and (is_custom or each.requires_grad))
        }

    def _run(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        operands = _tensors((args, kwargs))
        if op is aten.lift_fresh.default:  # What `torch.tensor` has just made.
            self.memory.define(args[0], Fixed.of(args[0], self._provenance).whole(-1))
        known = [self.memory.read(each).of for each in operands if each.numel()]
        varies = not all(isinstance(each, Fixed) for each in known)
        if torch.Tag.inplace_view in op.tags or op.is_view or op is aten._unsafe_view.default:
            results = op(*args, **kwargs)
            if varies and any(each.dtype != args[0].dtype for each in _tensors(results)):
                self.refuse(op, "it reads memory as another dtype")
            return results
        if op._schema.is_mutable:
            return self._write(op, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._refuse_a_draw()
        elif varies and op.overloadpacket not in _ONLY_OF_A_SHAPE:
            return self._compute(op, args, kwargs)
        results = op(*args, **kwargs)
        sources = frozenset().union(*(each.sources for each in known if isinstance(each, Fixed)))
        for each in _tensors(results):
            own = frozenset() if op.overloadpacket in _ONLY_OF_A_SHAPE else sources
            self.memory.define(each, Fixed.of(each, self._provenance, op._opname, own).whole(-1))
        return results

    def _refuse_a_draw(self) -> None:
        self.refuse(self._running[0], "it draws random numbers. For dropout, call model.eval()")

    def _compute(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        lower = ops.lowering_of(op)
        if not lower and op not in self._running[:-1] and (decompose := _decomposition(op)):
            steps = pytree.tree_map_only(Tensor, self._cut_off, (args, kwargs))
            with self:
                results = decompose(*steps[0], **steps[1])
            if results is not NotImplemented:
                return results
        results = op(*args, **kwargs)
        tensors = _tensors(results)
        try:
            if not lower:
                tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
                raise NoSlang(_READS_VALUES if tags & {*op.tags} else "there is no Slang for it")
            if (most := max([0, *(each.numel() for each in tensors)])) > _MOST_ELEMENTS:
                raise NoSlang(f"it makes {most} values a sample, and the most is {_MOST_ELEMENTS}")
            operation = Operation(op, tensors, self._provenance, self._read)
            values = pytree.tree_leaves(lower(operation, *args, **kwargs))
        except NoSlang as reason:
            self.refuse(self._running[0], reason)
            values = [self._stand_in(each) for each in tensors]
        for each, value in zip(tensors, values, strict=False):
            self.memory.define(each, value)
        return results

    def _stand_in(self, tensor: Tensor) -> Elements:
        """So that the run goes on, and finds the other refusals."""
        return Sample(tensor.numel(), "float", self._provenance, "refused").whole(-1)

    def _read(self, tensor: Tensor) -> Elements:
        found = self.memory.read(tensor)
        if not (found.of.has_slope and id(tensor) in self._detached):
            return found
        own = Operation(aten.detach.default, [tensor], self._provenance, self.memory.read)
        detached = own.apply("detach({0})", "float", found)
        detached.of.has_slope = False
        return detached

    def _cut_off(self, tensor: Tensor) -> Tensor:
        """A decomposition may take views of it, which would not be known as detached."""
        is_cut = id(tensor) in self._detached and self.memory.varies(tensor)
        return self._run(aten.clone.default, [tensor], {}) if is_cut else tensor

    def _write(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """It is the op's functional twin, and a copy."""
        target = args[0] if args else None
        twin = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
        twin = getattr(twin, op._overloadname, None) if op.namespace == "aten" else None
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._refuse_a_draw()
            if isinstance(target, Tensor) and self.memory.is_own(target):
                return op(*args, **kwargs)  # The run goes on with sensible numbers.
        elif twin is None or twin is op or not isinstance(target, Tensor):
            self.refuse(self._running[0], "it writes to an argument. Use its result")
        elif not self.memory.is_own(target):
            self.refuse(self._running[0], "it changes the model's state, and a function has none")
        elif target.numel():
            result = self._run(twin, args, kwargs)
            if result.dtype != target.dtype:
                result = self._run(aten._to_copy.default, [result], {"dtype": target.dtype})
            value = self.memory.read(result)
            if target.requires_grad and not self._is_followed and self.memory.varies(target):
                own = Operation(op, [result], self._provenance, self.memory.read)
                value = own.apply("withSlopeOf({0}, {1})", "float", own.read(target), value)
            self.memory.write(target, value, self._provenance)
            target.copy_(result)
        return kwargs.get("out", target if op._schema.returns else None)


def _decomposition(op: OpOverload) -> Callable[..., Any] | None:
    if op.namespace == "prims":  # Each is written in ATen's ops.
        return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)
    found = decompositions.TABLE.get(op.overloadpacket) or decomposition_table.get(op)
    return found or (op.decompose if op._can_decompose() else None)


class _Escapes(TorchFunctionMode):
    """These take values out of torch with no op."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__):
            with _disable_current_modes():
                if self._recorder.memory.varies(args[0]):
                    self._recorder.refuse(f"Tensor.{function.__name__}", _READS_VALUES)
                return function(args[0].detach(), *args[1:], **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def record(model: Callable[[Tensor], Any], sample: Tensor, name: str) -> tuple[Sample, Elements]:
    """The argument, called `name`, and the result."""
    state = {}
    if isinstance(model, nn.Module):
        state = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    onlooker = Onlooker(model)
    recorder = _Recorder(SymbolicMemory(state, onlooker), onlooker)
    argument = Sample(sample.numel(), "float", Provenance(name), name)
    with torch.inference_mode(False), torch.enable_grad(), torch.backends.cudnn.flags():
        given = sample.detach().clone().requires_grad_().clone()
        recorder.memory.define(given, argument.whole(-1))
        try:
            with sdpa_kernel(SDPBackend.MATH), _Escapes(recorder), recorder:
                result = model(given)
                if is_valid := isinstance(result, Tensor) and result.is_floating_point():
                    result = result.clone()  # This notices if it is detached.
        except Exception:
            if not recorder.refusals:  # Otherwise it may only follow from one.
                raise
    if recorder.refusals:
        raise error_for(recorder.refusals, _RULE)
    if not (is_valid and result.numel()):
        found = f"{result.dtype}{[*result.shape]}" if torch.is_tensor(result) else type(result)
        raise ArgumentError(f"The model must return one tensor of floats, and returned {found}.")
    return argument, recorder.memory.read(result).flat()
