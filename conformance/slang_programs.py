"""Draws differentiable Slang: loops, branches, vectors, matrices, arrays, structs and helpers.

The macro REAL is the float type. Values stay near 1, so that finite differences are accurate.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

WEIGHTS = 4
SHAPES = {"real": (), "real2": (2,), "real3": (3,)}

_HEAD = """typealias real = REAL;
typealias real2 = vector<REAL, 2>;
typealias real3 = vector<REAL, 3>;
struct Pair : IDifferentiable { real a; real3 v; };
"""
_SQUASHES = ("sin({})", "tanh({})", "cos({})")
_DEEPEST_BLOCK = 3


@dataclass(frozen=True)
class Program:
    """Its function is `f(real x, real2 u, real3 v, weights, int n)`, for an n from 0 to 3."""

    source: str
    has_view: bool
    """Whether the weights are a DiffTensorView, and not an array."""


@dataclass
class _Scope:
    places: dict[str, list[str]]
    """By type, what can be assigned to."""
    integers: list[str]
    result: str
    depth: int = 0
    in_loop: bool = False
    has_weights: bool = False

    def inner(self, counter: str | None = None, in_loop: bool = False) -> "_Scope":
        places = {kind: [*names] for kind, names in self.places.items()}
        integers = [*self.integers, *filter(None, [counter])]
        in_loop = in_loop or self.in_loop
        return _Scope(places, integers, self.result, self.depth + 1, in_loop, self.has_weights)


class _Drawer:
    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self.helpers: list[tuple[str, str]] = []
        """The name and the result of each."""
        self._names = 0

    def _name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def _one_of(self, *makers: Callable[[], str]) -> str:
        return self.random.choice(makers)()

    def _index(self, scope: _Scope, count: int) -> str:
        return f"({self.random.choice(scope.integers)} + 12) % {count}"

    def _leaf(self, kind: str, scope: _Scope) -> str:
        choice, luck = self.random.choice, self.random.random()
        if kind == "real" and luck < 0.1:
            return f"real({choice(scope.integers)}) * real(0.25)"
        if kind == "real" and luck < 0.25 and scope.has_weights:
            return f"weights[{self._index(scope, WEIGHTS)}]"
        # The latest are the likeliest to have been through a loop.
        return choice(scope.places[kind][-3:] if luck < 0.7 else scope.places[kind])

    def value(self, kind: str, scope: _Scope, depth: int = 2) -> str:
        if depth == 0 or self.random.random() < 0.2:
            return self._leaf(kind, scope)
        choice = self.random.choice

        def of(own: str = kind) -> str:
            return self.value(own, scope, depth - 1)

        makers = [
            lambda: f"({of()} {choice('+-*')} {of()})",
            lambda: choice(_SQUASHES).format(of()),
            lambda: f"{choice(['min', 'max'])}({of()}, {of()})",
            lambda: f"({self._condition(scope)} ? {of()} : {of()})",
        ]
        if kind == "real":
            vector = choice(["real2", "real3"])
            makers += [
                lambda: f"dot({of(vector)}, {of(vector)})",
                lambda: f"{of(vector)}.{choice('xy')}",
                lambda: f"{of('real3')}[{self._index(scope, 3)}]",
                lambda: f"sqrt(abs({of()}) + real(1))",
            ]
        else:
            makers += [
                lambda: f"({of()} {choice('**+-')} {of('real')})",
                lambda: f"({of('real')} * {of()})",
                lambda: f"({of()} / (real(1) + abs({of('real')})))",
                lambda: f"lerp({of()}, {of()}, {kind}(sin({of('real')})))",
            ]
        if kind == "real2":
            makers += [
                lambda: f"real2({of('real')}, {of('real')})",
                lambda: f"{of('real3')}.zx",
                lambda: f"mul(matrix<real, 2, 2>({of()}, {of()}) * {of('real')}, {of()})",
            ]
        if kind == "real3":
            makers += [
                lambda: f"real3({of('real2')}, {of('real')})",
                lambda: f"cross({of()}, {of()})",
            ]
        text = choice(makers)()
        return text if text.startswith("(") and text.endswith(")") else f"({text})"

    def _condition(self, scope: _Scope) -> str:
        return self._one_of(
            lambda: f"{self._leaf('real', scope)} > real({self.random.choice([-0.3, 0.1, 0.4])})",
            lambda: f"{self.random.choice(scope.integers)} == {self.random.randrange(3)}",
        )

    def _declaration(self, scope: _Scope) -> str:
        name, kind = self._name("t"), self.random.choice([*SHAPES, "real", "Pair", "array"])
        if kind == "Pair":
            text = f"Pair {name} = {{ {self.value('real', scope)}, {self.value('real3', scope)} }};"
            scope.places["real"].append(f"{name}.a")
            scope.places["real3"].append(f"{name}.v")
        elif kind == "array":
            items = ", ".join(self.value("real", scope, 1) for _ in range(3))
            text = f"real {name}[3] = {{ {items} }};"
            scope.places["real"].append(f"{name}[{self._index(scope, 3)}]")
        else:
            text = f"{self.random.choice([kind, 'var'])} {name} = {self.value(kind, scope)};"
            scope.places[kind].append(name)
        return text

    def _assignment(self, scope: _Scope) -> str:
        kind = self.random.choice([*SHAPES, "real"])
        place = self.random.choice(scope.places[kind])
        own = kind if self.random.random() < 0.7 else "real"
        if own != kind and self.random.random() < 0.4:
            place += self._one_of(lambda: ".y", lambda: f"[{self._index(scope, 2)}]")
        sign = self.random.choice(["=", "+=", "+=", "-=", "*="])
        return f"{place} {sign} {self.random.choice(_SQUASHES).format(self.value(own, scope))};"

    def _call(self, scope: _Scope) -> str:
        if not self.helpers:
            return self._assignment(scope)
        (helper, kind), name = self.random.choice(self.helpers), self._name("t")
        pair = f"Pair({self.value('real', scope, 1)}, {self.value('real3', scope, 1)})"
        changed = self.random.choice([each for each in scope.places["real"] if "[" not in each])
        arguments = f"{changed}, {self.value('real2', scope, 1)}, {pair}, {self._index(scope, 4)}"
        scope.places[kind].append(name)
        return f"{kind} {name} = {helper}({arguments});"

    def _branch(self, scope: _Scope) -> str:
        text = f"if ({self._condition(scope)})\n{self._block(scope.inner())}"
        return f"{text}\nelse\n{self._block(scope.inner())}" if self.random.random() < 0.5 else text

    def _jump(self, scope: _Scope) -> str:
        leaving = f"return {self.value(scope.result, scope, 1)}"
        jump = self.random.choice(["break", "continue", leaving]) if scope.in_loop else leaving
        return f"if ({self._condition(scope)}) {jump};"

    def _loop(self, scope: _Scope) -> str:
        i, start = self._name("i"), self.random.choice(scope.integers)
        kind = self.random.choice(["int"] * 6 + ["int64_t"])
        heads = [
            f"[MaxIters(3)] for ({kind} {i} = 0; {i} < 3; {i}++)",
            f"[MaxIters(4)] for ({kind} {i} = 0; {i} <= n; {i}++)",
            f"[MaxIters(4)] for ({kind} {i} = -n; {i} <= n; {i} += 2)",
            f"[MaxIters(2)] for ({kind} {i} = {start}; {i} > {start} - 2; --{i})",
            f"for (int {i} = 0; {i} < 2; {i}++)",
            f"[ForceUnroll] for (int {i} = 0; {i} < 2; {i}++)",
        ]
        body = self._block(scope.inner(f"int({i})", in_loop=True))
        return self.random.choice(
            [
                *(f"{head}\n{body}" for head in heads),
                f"int {i} = n;\n[MaxIters(4)] while ({i}++ < 3)\n{body}",
                f"int {i} = 0;\n[MaxIters(4)] do\n{body}\nwhile (++{i} < n);",
            ]
        )

    def statements(self, scope: _Scope, count: int) -> list[str]:
        makers = [self._declaration, self._assignment, self._assignment, self._call]
        if scope.depth < _DEEPEST_BLOCK:
            makers += [self._branch, self._loop] + ([] if scope.depth else [self._loop] * 2)
        if scope.in_loop or self.random.random() < 0.3:
            makers.append(self._jump)
        return [self.random.choice(makers)(scope) for _ in range(count)]

    def _block(self, scope: _Scope) -> str:
        return _braced(
            [*self.statements(scope, self.random.randint(0, 2)), self._assignment(scope)]
        )

    def function(self, name: str, parameters: str, scope: _Scope, size: int) -> str:
        """Its result mixes a vector with the scalars, so that few statements are dead."""
        body = self.statements(scope, self.random.randint(1, size))
        result = self.value(scope.result, scope)
        for scalar in self.random.sample(scope.places["real"], 2):
            result = f"({result} {self.random.choice('**+')} {scalar})"
        rest = f"dot({scope.places['real2'][-1]}, {scope.places['real3'][-1]}.yz)"
        body.append(f"return {result} + {rest};")
        return f"[Differentiable] {scope.result} {name}({parameters})\n{_braced(body)}\n"


def _braced(statements: list[str]) -> str:
    lines = (line for each in statements for line in each.splitlines())
    return "\n".join(["{", *(f"    {line}" for line in lines), "}"])


def draw(seed: str) -> Program:
    drawer, parts = _Drawer(seed), [_HEAD]
    choice = drawer.random.choice
    for number in range(choice([0, 1, 1, 2])):
        places = {"real": ["x", "p.a"], "real2": ["u"], "real3": ["p.v"]}
        scope = _Scope(places, ["n"], choice([*SHAPES]))
        text = drawer.function(f"helper{number}", "inout real x, real2 u, Pair p, int n", scope, 2)
        parts.append(choice(["", "", "[ForceInline] ", "[PreferRecompute] "]) + text)
        drawer.helpers.append((f"helper{number}", scope.result))
    has_view = drawer.random.random() < 0.25
    weights = "DiffTensorView<real> weights" if has_view else f"real weights[{WEIGHTS}]"
    places = {"real": ["x", "u.x"], "real2": ["u"], "real3": ["v"]}
    scope = _Scope(places, ["n"], choice([*SHAPES]), has_weights=True)
    parts.append(drawer.function("f", f"real x, real2 u, real3 v, {weights}, int n", scope, 5))
    return Program("".join(parts), has_view)
