"""Prints the graph as the body of a function that follows the model line by line."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from slang_inductor.codegen.printing.expressions import literal
from slang_inductor.inline.excerpts import words_of
from slang_inductor.inline.operation import CAST, OFFSETS
from slang_inductor.inline.provenance import Provenance
from slang_inductor.inline.quantities import (
    Assembled,
    Called,
    Elements,
    Elementwise,
    Fixed,
    Folded,
    Kind,
    Picked,
    Quantity,
    Sample,
    positions_of,
)
from slang_inductor.inline.spelling import WIDTH, Identifiers, comment, wrapped
from slang_inductor.inline.subscripts import Irregular, subscript
from slang_inductor.ir import DType

_INDENT, _RESULT = "    ", "result"
_LONGEST_LIST, _LONGEST_EXPRESSION, _USUAL_OPERAND = 4, 80, 10
_LARGEST_TABLE = 64
_ACTIVATIONS = "relu sigmoid silu gelu geluTanh mish softplus safeTanh hardswish hardsigmoid"

# From the loosest. Few readers know how the bitwise ones bind, so those get more brackets.
_LEVELS = "& | ^ >>", "== != < <= > >=", "+ -", "* /"
_BINDING = {each: at for at, level in enumerate(_LEVELS, 1) for each in level.split()}
_PREFIX, _ATOM = 5, 6
_INFIX = re.compile(r"(?:\{0\}|[\d.]+) (\S+) (?:\{\d\}|\d+)")


class _Text(NamedTuple):
    text: str
    operator: str = ""

    @property
    def binding(self) -> int:
        is_prefixed = self.text.startswith(("-", "!", "~", "no_diff "))
        return _BINDING.get(self.operator, _PREFIX if is_prefixed else _ATOM)


def _bracketed(template: str, operands: Sequence[_Text]) -> tuple[list[str], str]:
    """The operands as the template needs them, and its operator."""
    operator = found[1] if (found := _INFIX.fullmatch(template)) else ""
    own = _BINDING.get(operator, _PREFIX if template[0] in "-!~" else 0)
    texts = []
    for at, each in enumerate(operands):
        leads = at == 0 and template.startswith("{0}")
        is_tight = each.binding > own or (each.binding == own and leads and own != _BINDING["<"])
        if own == _BINDING["&"] and each.operator:
            is_tight = leads and each.operator == operator
        texts.append(each.text if is_tight else f"({each.text})")
    return texts, operator


class Body:
    def __init__(self, argument: Sample, result: Elements, taken: Iterable[str]) -> None:
        self.quantities = [*result.of.ancestry()]
        self._has_longs = any(each.needs_64_bits for each in self.quantities)
        self._reads = collections.defaultdict[Quantity, list[tuple[Quantity, Elements]]](list)
        for reader in self.quantities:
            for operand in reader.operands:
                self._reads[operand.of].append((reader, operand))
        self._result = result
        self._inlined: dict[Quantity, int] = {}
        """For each, about how long its expression is."""
        for each in self.quantities:
            self._consider_inlining(each)

        templates = (getattr(each, "template", "") for each in self.quantities)
        templates = (re.sub(r"\{\w*\}", "", each) for each in templates)
        self._identifiers = Identifiers({"i", "k", _RESULT, *taken, *words_of(" ".join(templates))})
        self.names: dict[Quantity, str] = {argument: self._identifiers.new(argument.hint, "x")}
        self.namespaces: dict[object, str] = {}
        self.fixed: dict[Fixed, str] = {}
        """Those that the statements name."""
        self.mapped: dict[str, None] = {}
        """The activations that they apply to whole arrays."""
        self.lines: list[str] = []
        self._provenance: Provenance | None = None
        for each in self.quantities:
            if isinstance(each, Fixed) and each.key:
                self.names[each] = self._identifiers.new(each.key)
        for each in self.quantities:
            if not (isinstance(each, Sample | Fixed | Picked) or each in self._inlined):
                self._print(each)
        if self.names.get(result.of) != _RESULT:
            self._define(_RESULT, "float", [(positions_of(len(result.positions)), result)])
        self._line(f"return {_RESULT};")

    def type_of(self, kind: Kind) -> str:
        return ("int64_t" if self._has_longs else "int") if kind == "long" else kind

    def is_weight(self, fixed: Fixed) -> bool:
        """The others are part of the code, as the frequencies of an encoding are."""
        is_passed = any(_takes_whole(*read) for read in self._reads[fixed])
        is_data = bool(fixed.sources) or fixed.size > _LARGEST_TABLE or is_passed
        return fixed.kind == "float" and is_data

    def number(self, value: float, kind: Kind) -> str:
        if kind == "float":
            special = {"INFINITY": "asfloat(0x7f800000)", "NAN": "asfloat(0x7fc00000)"}
            text = literal(DType.FLOAT32, value).removesuffix("f")
            return re.sub("[A-Z]+", lambda name: special[name[0]], text)
        if kind == "bool" or self.type_of(kind) == "int64_t":
            return literal(DType.BOOL if kind == "bool" else DType.INT64, value)
        return str(value) if abs(value) < 2**31 else f"int({value % 2**32}u)"

    def _consider_inlining(self, quantity: Quantity) -> None:
        """It stays within its statement, and none of its elements is computed twice."""
        reads = self._reads[quantity]
        if not isinstance(quantity, Elementwise) or quantity is self._result.of:
            return
        read = torch.cat([operand.positions.flatten() for _, operand in reads])
        length = len(quantity.template) + sum(
            self._inlined.get(each.of, _USUAL_OPERAND) for each in quantity.operands
        )
        if (
            all(reader.provenance == quantity.provenance for reader, _ in reads)
            and not any(_takes_whole(reader, operand) for reader, operand in reads)
            and len(read.unique()) == len(read)
            and length <= _LONGEST_EXPRESSION
        ):
            self._inlined[quantity] = length

    def _name(self, quantity: Quantity) -> str:
        """What a statement passes on gets its name, and its steps get longer ones."""
        at = quantity.provenance
        if quantity is self._result.of and self._is_array(self._result):
            return _RESULT
        stem = "value" if at.name in ("forward", "<lambda>") else at.name
        passes_on = any(
            reader.provenance != at or isinstance(reader, Picked)
            for reader, _ in self._reads[quantity]
        )
        return self._identifiers.new(stem if passes_on else f"{stem}_{quantity.hint}")

    def _line(self, text: str, depth: int = 0) -> None:
        self.lines += wrapped(_INDENT * depth + text, WIDTH - len(_INDENT))

    def _print(self, quantity: Quantity) -> None:
        if quantity.provenance != self._provenance:
            self._provenance = quantity.provenance
            self.lines += [""] if self.lines else []
            self.lines += comment(quantity.provenance.text, WIDTH - len(_INDENT))
        name = self._name(quantity)
        if isinstance(quantity, Called):
            self._call(quantity, name)
        elif isinstance(quantity, Folded):
            self._fold(quantity, name)
        elif isinstance(quantity, Assembled):
            self._define(
                name, quantity.kind, [*zip(quantity.places, quantity.operands, strict=True)]
            )
        else:
            assert isinstance(quantity, Elementwise)
            self._map(quantity, name)
        self.names[quantity] = name

    def _call(self, call: Called, name: str) -> None:
        operands = [
            self._array(each, f"{name}_in")
            if _takes_whole(call, each)
            else self._text(each, "").text
            for each in call.operands
        ]
        for line in call.lines:
            self._line(line.format(*operands, name=name, namespace=self._namespace(call)))

    def _map(self, quantity: Elementwise, name: str) -> None:
        first, function = quantity.operands[0], quantity.template.removesuffix("({0})")
        if quantity.size == 1:
            self._line(f"let {name} = {self._text(quantity.whole(), '').text};")
        elif function in _ACTIVATIONS.split() and self._is_array(first):
            self.mapped[function] = None
            self._line(f"let {name} = {function}({self._array(first, name)});")
        else:
            self._define(name, quantity.kind, [(positions_of(quantity.size), quantity.whole(-1))])

    def _fold(self, fold: Folded, name: str) -> None:
        (rows,), kind = fold.operands, self.type_of(fold.kind)
        if fold.size == 1:
            self._line(f"{kind} {name} = {fold.start};")
        else:
            listed = f" {', '.join([fold.start] * fold.size)} " if fold.hint != "sum" else ""
            self._line(f"{kind}[{fold.size}] {name} = {{{listed}}};")

        def step(positions: Sequence[Tensor], counters: str) -> str:
            total = name if fold.size == 1 else f"{name}[{subscript(positions[0], counters)}]"
            term = self._text(Elements(rows.of, positions[1]), counters)
            return fold.template.format(total, term.text)

        self._loops(step, positions_of(fold.size, 1).expand_as(rows.positions), rows.positions)

    def _define(self, name: str, kind: Kind, pieces: Sequence[tuple[Tensor, Elements]]) -> None:
        size = sum(len(places) for places, _ in pieces)
        declaration = f"{self.type_of(kind)}[{size}] {name}"
        if size <= _LONGEST_LIST:
            texts = {
                int(place): self._text(Elements(piece.of, position), "").text
                for places, piece in pieces
                for place, position in zip(places, piece.positions, strict=True)
            }
            line = f"{declaration} = {{ {', '.join(texts[at] for at in sorted(texts))} }};"
            if len(line) + len(_INDENT) <= WIDTH:
                self._line(line)
                return
        self._line(f"{declaration};")
        for places, piece in pieces:

            def assign(positions: Sequence[Tensor], counters: str, of: Quantity = piece.of) -> str:
                value = self._text(Elements(of, positions[1]), counters)
                return f"{name}[{subscript(positions[0], counters)}] = {value.text};"

            self._loops(assign, places, piece.positions)

    def _loops(self, statement: Callable[[Sequence[Tensor], str], str], *positions: Tensor) -> None:
        """Slang differentiates loops best once they are unrolled."""
        positions = tuple(each.squeeze() for each in positions)
        extents = positions[0].shape
        counters = "ik"[: len(extents)]
        try:
            text = statement(positions, counters)
        except Irregular:
            for each in zip(*positions, strict=True):
                self._loops(statement, *each)
            return
        for depth, (i, extent) in enumerate(zip(counters, extents, strict=True)):
            self._line(f"[ForceUnroll] for (int {i} = 0; {i} < {extent}; {i}++)", depth)
        self._line(text, len(counters))

    def _is_array(self, elements: Elements) -> bool:
        of = elements.of
        is_scalar = isinstance(of, Elementwise | Folded) and of.size == 1
        return elements.is_whole and not (
            is_scalar or isinstance(of, Picked) or of in self._inlined
        )

    def _array(self, elements: Elements, wish: str) -> str:
        """The name of an array that holds just these, after any statements that make one."""
        if self._is_array(elements):
            return self._named(elements.of)
        name, flat = self._identifiers.new(wish), elements.flat()
        self._define(name, flat.of.kind, [(positions_of(len(flat.positions)), flat)])
        return name

    def _named(self, quantity: Quantity) -> str:
        if isinstance(quantity, Fixed):
            if quantity not in self.names:
                at, sources = quantity.provenance, [*quantity.sources]
                is_assigned = all(reader.provenance != at for reader, _ in self._reads[quantity])
                wishes = [at.name] if is_assigned and not sources else []
                stem = sources[0] if len(sources) == 1 else at.name
                self.names[quantity] = self._identifiers.new(*wishes, f"{stem}_{quantity.hint}")
            self.fixed[quantity] = self.names[quantity]
        return self.names[quantity]

    def _namespace(self, quantity: Quantity) -> str:
        if not quantity.adapter:
            return ""
        sources = quantity.adapter.sources
        key = sources, quantity.adapter.signature.usage.constants
        if key not in self.namespaces:
            self.namespaces[key] = self._identifiers.new(sources.stem or "user", "user")
        return self.namespaces[key]

    def _text(self, elements: Elements, counters: str) -> _Text:
        """Of the element at the loops' counters."""
        of, positions = elements.of, elements.positions
        if isinstance(of, Fixed) and not self.is_weight(of):
            first, *others = of.values.flatten()[positions].flatten().tolist()
            if all(repr(each) == repr(first) for each in others):
                return _Text(self.number(first, of.kind))
            if of.hint == OFFSETS:
                with contextlib.suppress(Irregular):
                    return _Text(subscript(of.values.flatten()[positions], counters), "+")
        if isinstance(of, Picked):
            axes = torch.unravel_index(positions, of.shape) if of.shape else ()
            subscripts = "".join(f"[{subscript(each, counters)}]" for each in axes)
            name, kind = self.names[of.operands[0].of], self.type_of(of.kind)
            return _Text(of.template.format(name=name, subscripts=subscripts, type=kind))
        if isinstance(of, Elementwise) and of not in self.names:
            return self._expression(of, positions, counters)
        if isinstance(of, Elementwise | Folded) and of.size == 1:
            return _Text(self.names[of])
        at = subscript(positions, counters)
        return _Text(f"{self._named(of)}[{at}]")

    def _expression(self, of: Elementwise, positions: Tensor, counters: str) -> _Text:
        operands = [
            _Text(self._named(x.of))
            if _takes_whole(of, x)
            else self._text(Elements(x.of, x.positions[positions]), counters)
            for x in of.operands
        ]
        kind = self.type_of(of.kind)
        is_idle = of.template == CAST and kind == self.type_of(of.operands[0].of.kind)
        if is_idle or of.template == "{0}":
            return operands[0]
        texts, operator = _bracketed(of.template, operands)
        named = {"type": kind, "array": texts[0], "namespace": self._namespace(of)}
        return _Text(of.template.format(*texts, **named), operator)


def _takes_whole(reader: Quantity, operand: Elements) -> bool:
    if isinstance(reader, Elementwise):
        return "{array}" in reader.template and operand is reader.operands[0]
    return isinstance(reader, Called) and operand.positions.dim() > 0
