"""Reads the statements that Inductor writes for the host, as steps of a program.

Inductor keeps most of them only as text: calls of ATen, views, assertions and the arithmetic of
sizes. That text also differs least between torch's releases. Whatever has no step stays `Python`.
"""

import ast
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch._inductor.select_algorithm import extern_kernels

from slang_inductor.program import steps as s

_SIGNS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.And: "and",
    ast.Or: "or",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.USub: "negate",
    ast.Not: "not",
}
_METHODS = {"as_strided", "clone", "copy_", "detach", "item", "size", "storage_offset", "stride"}
_ALLOCATORS = {"empty_strided_cpu": "cpu", "empty_strided_cuda": "cuda"}
# The names that Inductor's module imports, for what they stand for.
_IMPORTED = {"torch": "torch", "aten": "torch.ops.aten", "device": "torch.device"}
_NUMBERS = {"inf": math.inf, "nan": math.nan, "math.inf": math.inf, "math.nan": math.nan}


class _NoStep(Exception):
    pass


def read_size(text: str) -> s.Expression:
    """Takes the Python for a size or a scalar."""
    tree = ast.parse(text, mode="eval").body
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    try:
        return _Reader(names - {*_IMPORTED, *_NUMBERS, "math"}).expression(tree)
    except _NoStep:
        return s.Python(text)


def read_call(
    module: str, constants: Collection[str], known: Mapping[str, s.Step | None]
) -> tuple[s.Step, ...]:
    """The steps of the module's `call`. `known` has those that we wrote, by their line."""
    tree = ast.parse(module)
    scopes = [tree.body, *(node.body for node in tree.body if isinstance(node, ast.ClassDef))]
    [call] = (
        node
        for scope in scopes
        for node in scope
        if isinstance(node, ast.FunctionDef) and node.name == "call"
    )
    names = (node for node in ast.walk(call) if isinstance(node, ast.Name))
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return tuple(_Reader({*assigned, *constants}).steps(call.body, module.split("\n"), known))


def _path(node: ast.expr) -> str:
    """Of a name with attributes. It is empty for anything else."""
    if isinstance(node, ast.Attribute) and (owner := _path(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _in_torch(path: str) -> str:
    root, dot, rest = path.partition(".")
    if root in _IMPORTED:
        return _IMPORTED[root] + dot + rest
    function = getattr(extern_kernels, rest, None) if root == "extern_kernels" else None
    if isinstance(function, torch._ops.OpOverload):
        return f"torch.ops.{function}"
    if function is not None and getattr(torch, name := function.__name__, None) is function:
        return f"torch.{name}"
    raise _NoStep


class _Reader:
    def __init__(self, variables: Collection[str]) -> None:
        self._variables = variables

    def steps(
        self, body: Sequence[ast.stmt], lines: Sequence[str], known: Mapping[str, s.Step | None]
    ) -> Iterator[s.Step]:
        for node in body:
            line = lines[node.lineno - 1]
            if line.strip() in known:
                is_first_on_line = not line[: node.col_offset].strip()
                if is_first_on_line and (step := known[line.strip()]):
                    yield step
                continue
            match node:
                case ast.Assign(value=ast.Name("args")):
                    pass  # The program lists its inputs.
                case ast.Expr(ast.Call(callee)) if _path(callee) == "args.clear":
                    pass
                case ast.With(
                    [ast.withitem(ast.Call(guard, [ast.Constant(int(index))]), None)]
                ) if _path(guard) == "torch.cuda._DeviceGuard":
                    yield s.OnGpu(index, tuple(self.steps(node.body, lines, known)))
                case _:
                    try:
                        yield self._step(node)
                    except _NoStep:
                        yield s.Python(ast.unparse(node))

    def _step(self, node: ast.stmt) -> s.Step:
        match node:
            case ast.Assign(
                [ast.Name(name)],
                ast.Call(ast.Name(callee), [shape, strides, ast.Attribute(_, dtype)]),
            ) if callee in _ALLOCATORS:
                layout = self._all([shape, strides])
                return s.Allocate(name, _ALLOCATORS[callee], dtype, *layout)
            case ast.Assign(
                [ast.Name(name)],
                ast.Call(
                    ast.Name("empty_strided"),
                    [shape, strides],
                    [
                        ast.keyword("device", ast.Constant("slang")),
                        ast.keyword("dtype", ast.Attribute(_, dtype)),
                    ],
                ),
            ):
                return s.Allocate(name, "slang", dtype, *self._all([shape, strides]))
            case ast.Assign([ast.Name(name)], value):
                return s.Assign(name, self.expression(value))
            case ast.Expr(call):
                return s.Perform(self.expression(call))
            case ast.Delete(targets) if all(isinstance(each, ast.Name) for each in targets):
                return s.Free(tuple(map(_path, targets)))
            case ast.If(
                ast.UnaryOp(ast.Not(), condition),
                [ast.Raise(ast.Call(ast.Name("RuntimeError"), [ast.Constant(str(message))]))],
                [],
            ):
                return s.Require(self.expression(condition), message)
            case ast.Return(ast.Tuple(results)):
                return s.Return(self._all(results))
        raise _NoStep

    def _all(self, nodes: Sequence[ast.expr]) -> tuple[s.Expression, ...]:
        return tuple(map(self.expression, nodes))

    def expression(self, node: ast.expr) -> s.Expression:
        match node:
            case ast.Constant(int() | float() | str() | None as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Name(name) if name in self._variables:
                return s.Name(name)
            case ast.Name() | ast.Attribute():
                path = _path(node)
                return _NUMBERS[path] if path in _NUMBERS else s.TorchName(_in_torch(path))
            case ast.Tuple(items):
                return self._all(items)
            case ast.List(items):
                return s.ListOf(self._all(items))
            case ast.UnaryOp(sign, operand) if type(sign) in _SIGNS:
                return s.Formula(_SIGNS[type(sign)], self._all([operand]))
            case ast.BinOp(left, op, right) if type(op) in _SIGNS:
                return s.Formula(_SIGNS[type(op)], self._all([left, right]))
            case ast.Compare(left, [test], [right]) if type(test) in _SIGNS:
                return s.Formula(_SIGNS[type(test)], self._all([left, right]))
            case ast.BoolOp(word, [first, *others]):
                rest = ast.BoolOp(word, others) if others[1:] else others[0]
                return s.Formula(_SIGNS[type(word)], self._all([first, rest]))
            case ast.IfExp(condition, chosen, otherwise):
                return s.Formula("choose", self._all([condition, chosen, otherwise]))
            case ast.Call(ast.Name("Where"), operands):  # Inductor prints it, and never defines it.
                return s.Formula("choose", self._all(operands))
            case ast.Subscript(whole, position):
                return s.Formula("item", self._all([whole, position]))
            case ast.Call():
                return self._call(node)
        raise _NoStep

    def _call(self, node: ast.Call) -> s.Expression:
        path, arguments = _path(node.func), self._all(node.args)
        keywords = tuple(
            (each.arg, self.expression(each.value)) for each in node.keywords if each.arg
        )
        if len(keywords) < len(node.keywords):
            raise _NoStep
        if path == "reinterpret_tensor" and not keywords:
            return s.View(*arguments)
        if path in s.FUNCTIONS and not keywords:
            return s.Formula(path, arguments)
        is_on_a_value = not path or path.partition(".")[0] in self._variables
        if (
            is_on_a_value
            and isinstance(method := node.func, ast.Attribute)
            and method.attr in _METHODS
        ):
            tensor = self.expression(method.value)
            return s.TorchCall(f"torch.Tensor.{method.attr}", (tensor, *arguments), keywords)
        return s.TorchCall(_in_torch(path), arguments, keywords)
