"""Slang that calls a user's function, or its derivative, on plain scalars and views."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.functions.sources import Sources
from slang_inductor.functions.types import (
    DiffView,
    Leaf,
    Numbers,
    Parameter,
    Resource,
    Signature,
    Usage,
    leaves,
)
from slang_inductor.toolchain import slang, workspace
from slang_inductor.toolchain.cache import digest

Mode = Literal["value", "backward", "forward"]


class Slot(NamedTuple):
    """A tensor that a call takes or gives: a leaf, or that leaf's derivative."""

    leaf: Leaf
    derivative: bool = False

    @property
    def is_view(self) -> bool:
        return not isinstance(self.leaf.type, Numbers)

    @property
    def numbers(self) -> Numbers:
        assert isinstance(self.leaf.type, Numbers)
        return self.leaf.type

    @property
    def width(self) -> int:
        """How many components it has."""
        return math.prod(self.numbers.shape)

    @property
    def own_rank(self) -> int | None:
        """How many trailing dimensions one call takes. None if it takes the tensor as it is."""
        kind = self.leaf.type
        if isinstance(kind, Resource) and kind.family == "tensor":
            return kind.rank + len(kind.element.shape)
        return len(kind.shape) if isinstance(kind, Numbers) else None

    @property
    def label(self) -> str:
        return f"the derivative of {self.leaf.label}" if self.derivative else self.leaf.label

    def components(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, self.numbers.shape))


ITS_VALUES = "values"
"""The variant of a forward derivative that gives the values which it computes on the way."""
PAIRED = "paired"
"""The variant of a function that gets its views' derivatives, for a `bwd_diff` of its own."""

# A kernel spells out each component, so its text and its time to compile grow with them.
_MOST_COMPONENTS = 64
_MOST_IN_ALL = 512
# With these a user says what the derivative is, and forward mode need not agree.
_USERS_OWN = (
    r"BackwardDerivative|__func_extension|(load|store)Once|load_once"
    r"|\.\s*(diff|d_in|d_out|_grad_in|_grad_out)\b"
)


class Adapter:
    """A module called `name`, with a function of that name.

    It takes each component of the operands that are numbers, and then the `views`. It returns a
    `<name>_Results`, whose fields r0, r1 and so on are the components of the results.
    """

    def __init__(
        self, sources: Sources, signature: Signature, mode: Mode, variant: str | None = None
    ) -> None:
        self.sources, self.signature, self.mode = sources, signature, mode
        stem = re.sub(r"[^a-zA-Z0-9]+", "_", signature.name).strip("_")
        kind = "" if mode == "value" else f"_{mode}"
        self.title = f"{stem if stem[:1].isalpha() else f'f{stem}'}{kind}"
        roles = [each.role for each in signature.parameters if each.role != "argument"]
        unusual = variant, roles, signature.usage != Usage() and signature.usage
        identity = digest(sources.digest, signature, *filter(None, unusual))
        self.name = f"{self.title}_{identity[:12]}"
        self.operands, self.results = _slots(signature, mode)
        if variant == ITS_VALUES:
            self.results = _slots(signature, "value")[1]
        if variant == PAIRED:
            paired = (x for x in self.operands if x.is_view and x.leaf.differentiable)
            self.operands += tuple(Slot(x.leaf, True) for x in paired)
        slots = (*self.operands, *self.results)
        self.views = tuple(dict.fromkeys(slot for slot in slots if slot.is_view))
        """One that is an operand and a result is changed in place."""
        counts = [0, *(slot.width for slot in slots if not slot.is_view)]
        self.is_wide = max(counts) > _MOST_COMPONENTS or sum(counts) > _MOST_IN_ALL
        self.inputs, self.outputs = _variables(self.operands, "in"), _variables(self.results, "r")
        """The names of the components of each slot that is no view."""
        workspace.offer(self.name, functools.cache(self.files), sources.flags)

    def mentions(self, pattern: str) -> bool:
        """Whether the user's code that a call may reach does."""
        return any(re.search(pattern, x) for x in self.sources.code_behind(self.signature.call))

    @functools.cached_property
    def is_slangs_own(self) -> bool:
        """Whether Slang derives all of its derivatives."""
        return not self.mentions(_USERS_OWN)

    def _parameters(self) -> list[str]:
        return [*_declared(self.inputs), *(f"View_ view{at}" for at in range(len(self.views)))]

    def files(self) -> dict[str, workspace.File]:
        """A second module keeps the user's public names away from the kernel."""
        name, fields = f"{self.name}_inner", _declared(self.outputs)
        inner = Writer()
        parameters = ", ".join([*self._parameters(), *(f"out {field}" for field in fields)])
        body = _Body(inner, self, self.inputs, self.outputs)
        if self.signature.usage.wrapped:
            body.print_wrapper()
        with inner.block(f"public void {name}({parameters})"):
            body.print()
        addition = self.sources.renamed(inner.text())
        files = self.sources.files(name, addition, self._tailored_texts())

        passed = [each.split()[1] for each in self._parameters()]
        passed += [f"results.{each.split()[1]}" for each in fields]
        return files | self.outer_module(name, f"{name}({', '.join(passed)});")

    def outer_module(self, imported: str, body: str) -> dict[str, workspace.File]:
        """The body fills `results`."""
        name, out = self.name, Writer()
        out.line(f"import users;\nimport {imported};")
        with out.block(f"public struct {name}_Results"):
            for field in _declared(self.outputs) or ["int nothing"]:
                out.line(f"public {field};")
        with out.block(f"public {name}_Results {name}({', '.join(self._parameters())})"):
            out.line(f"{name}_Results results = {{}};")
            for line in body.splitlines():
                out.line(line)
            out.line("return results;")
        return {f"{name}.slang": workspace.File(out.text(), f"<{self.title}>")}

    def _tailored_texts(self) -> list[str]:
        """They are made without expanding macros, so Slang may reject them. Then we do without."""
        sources, trial, signature = self.sources, f"{self.name}_trial", self.signature
        assigned = (each for each in signature.parameters if each.role == "global")
        types = {sources.renamed(each.name): each.type.name for each in assigned}
        whole = sources.with_variables(types, dict(signature.usage.constants))
        if texts := sources.tailored(signature.call, self.mode, whole):
            workspace.offer(trial, lambda: sources.files(trial, "", texts), sources.flags)
        return texts if texts and slang.accepts(trial) else whole


def _slots(signature: Signature, mode: Mode) -> tuple[tuple[Slot, ...], tuple[Slot, ...]]:
    inputs, outputs = leaves(signature.inputs), leaves(signature.outputs)
    values = tuple(map(Slot, inputs))
    if signature.is_kernel:  # Its caller owns the derivatives, and numbers have none.
        return (*values, *(Slot(x, True) for x in inputs if isinstance(x.type, DiffView))), ()
    outputs += tuple(leaf for leaf in inputs if leaf.label in signature.usage.written)
    of_inputs, of_outputs = (
        tuple(Slot(leaf, True) for leaf in side if leaf.differentiable)
        for side in (inputs, outputs)
    )
    if mode == "value":
        return values, tuple(map(Slot, outputs))
    given, wanted = (of_outputs, of_inputs) if mode == "backward" else (of_inputs, of_outputs)
    return (*values, *given), wanted


def _variables(slots: Sequence[Slot], stem: str) -> dict[Slot, list[str]]:
    names = (f"{stem}{at}" for at in itertools.count())
    return {slot: [*itertools.islice(names, slot.width)] for slot in slots if not slot.is_view}


def _declared(variables: dict[Slot, list[str]]) -> list[str]:
    return [f"{slot.numbers.carrier} {name}" for slot in variables for name in variables[slot]]


class _Body:
    """The nth parameter is the variable `value<n>_`, and its derivative is `derivative<n>_`."""

    def __init__(
        self,
        out: Writer,
        adapter: Adapter,
        inputs: dict[Slot, list[str]],
        outputs: dict[Slot, list[str]],
    ) -> None:
        self._line, self._adapter, self._inputs, self._outputs = out.line, adapter, inputs, outputs
        signature = adapter.signature
        self._parameters = [*signature.parameters, *filter(None, [signature.result])]

    def _places(self, slot: Slot) -> list[str]:
        at = self._parameters.index(slot.leaf.parameter)
        variable = f"{'derivative' if slot.derivative else 'value'}{at}_{slot.leaf.path}"
        return [variable + "".join(f"[{n}]" for n in index) for index in slot.components()]

    def print_wrapper(self) -> None:
        signature = self._adapter.signature
        passed = [each for each in signature.parameters if each.role == "argument"]
        names = [f"argument{at}_" for at in range(len(passed))]
        declared = ", ".join(
            f"{'' if each.differentiable else 'no_diff '}{each.direction} {each.type.name} {name}"
            for each, name in zip(passed, names, strict=True)
        )
        function = signature.call
        if signature.usage.wrapped == "method":
            method = re.findall(r"\w+(?:<.*>)?$", function.removeprefix(passed[0].type.name))[0]
            function = f"{names.pop(0)}.{method}"
        mark = "" if self._adapter.mode == "value" else "[Differentiable] "
        result = signature.result
        returned = (
            f"{'' if result.differentiable else 'no_diff '}{result.type.name}" if result else ""
        )
        call = f"{'return ' if result else ''}{function}({', '.join(names)});"
        self._line(f"{mark}{returned or 'void'} wrapper_({declared}) {{ {call} }}")

    def print(self) -> None:
        adapter, line = self._adapter, self._line
        mode, signature = adapter.mode, adapter.signature
        paired = [each for each in self._parameters if each.differentiable and mode != "value"]
        for at, parameter in enumerate(self._parameters):
            line(f"typealias Type{at}_ = {parameter.type.name};")
            line(f"Type{at}_ value{at}_;")
            if parameter in paired:
                line(f"var derivative{at}_ = Type{at}_.dzero();")
        for slot, names in self._inputs.items():
            kind = slot.numbers.enum or slot.numbers.scalar
            for place, name in zip(self._places(slot), names, strict=True):
                line(f"{place} = {kind}({name});")
        self._print_views()

        arguments = {each: self._argument(each, each in paired) for each in self._parameters}
        pairs = [at for at, each in enumerate(arguments.values()) if each == f"pair{at}_"]
        for at, parameter in enumerate(self._parameters):
            if parameter.role == "global":
                line(f"{parameter.name} = value{at}_;")
        for at in pairs:
            line(f"var pair{at}_ = DifferentialPair<Type{at}_>(value{at}_, derivative{at}_);")
        receiver = (
            arguments.pop(signature.result) if signature.result and mode != "backward" else ""
        )
        function = {"value": "{}", "backward": "bwd_diff({})", "forward": "fwd_diff({})"}[mode]
        function = function.format("wrapper_" if signature.usage.wrapped else signature.call)
        call = f"{function}({', '.join(filter(None, arguments.values()))})"
        line(f"{receiver} = {call};" if receiver else f"{call};")
        for at in pairs:
            line(f"derivative{at}_ = pair{at}_.d;")
            if mode == "forward":
                line(f"value{at}_ = pair{at}_.p;")
        for slot, names in self._outputs.items():
            for place, name in zip(self._places(slot), names, strict=True):
                line(f"{name} = {slot.numbers.carrier}({place});")

    def _argument(self, parameter: Parameter, paired: bool) -> str | None:
        at = self._parameters.index(parameter)
        if parameter.role != "argument":
            return None
        if self._adapter.mode == "backward" and parameter.direction == "out":
            return f"derivative{at}_" if paired else None
        return f"pair{at}_" if paired else f"value{at}_"

    def _print_views(self) -> None:
        views = self._adapter.views
        for at, (leaf, derivative) in enumerate(views):
            place = f"value{self._parameters.index(leaf.parameter)}_{leaf.path}"
            if isinstance(leaf.type, Resource):
                if not derivative:
                    self._line(f"{place} = {self._made(leaf, leaf.type, at)};")
            elif not isinstance(leaf.type, DiffView):
                self._line(f"{place} = {leaf.type.name}(view{at});")
            elif derivative:
                self._line(f"{place}.diff.diff = si_TensorView<float>(view{at});")
            else:
                self._line(f"{place} = {leaf.type.name}({leaf.type.primal.name}(view{at}));")

    def _made(self, leaf: Leaf, kind: Resource, at: int) -> str:
        if kind.family == "pointer":
            return f"{kind.name}(view{at}.address)"
        if kind.derivatives == "none":
            return f"{kind.name}(view{at})"
        views, slot = self._adapter.views, Slot(leaf, True)
        derivatives = (
            f"view{views.index(slot)}" if slot in views else f"absentView_(view{at}.spare)"
        )
        return f"{kind.name}(view{at}, {derivatives})"
