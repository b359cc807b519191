"""A model as one graph, through `torch.export`: its inputs, weights, results and sizes."""

import copy
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo.exc import UserErrorType
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from slang_inductor.errors import ArgumentError, SlangError
from slang_inductor.exporting import refusals
from slang_inductor.exporting.refusals import Refusal

aten = torch.ops.aten

_DENSE: dict[str, Any] = {"memory_format": torch.contiguous_format}
_CPU = torch.device("cpu")
# Schedules need a bound, where the user has declared none.
_LARGEST_SIZE = 1 << 20
_BAD_SHAPES = UserErrorType.CONSTRAINT_VIOLATION, UserErrorType.INVALID_INPUT


class Size(NamedTuple):
    """The length of an input's axis, or an input that is an int. It is `step * symbol + shift`."""

    name: str
    symbol: sympy.Symbol
    low: int
    high: int
    example: int
    """These three are the symbol's."""
    step: int
    shift: int

    def length(self, value: Any) -> Any:
        return self.step * value + self.shift


class Port(NamedTuple):
    """An input or a result."""

    name: str
    example: Any
    """A fake tensor, a symbolic number, or a constant."""


@dataclass(frozen=True)
class Captured:
    module: GraphModule
    """Takes the weights and then the inputs. It returns those results that are tensors."""
    weights: dict[str, torch.Tensor]
    inputs: list[Port]
    results: list[Port]
    structures: tuple[pytree.TreeSpec, pytree.TreeSpec]
    sizes: list[Size]
    conditions: list[sympy.Basic]
    """What tracing assumed of the sizes, beside their ranges."""
    refused: list[Refusal]


def symbolic(number: Any) -> Any:
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return number.node.expr if is_symbolic else sympy.sympify(number)


class _Calling(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        if isinstance(function, types.FunctionType):
            # Tracing notes the user's lines only in functions of this name.
            code, defaults = function.__code__.replace(co_name="forward"), function.__defaults__
            self.forward = types.FunctionType(
                code, function.__globals__, None, defaults, function.__closure__
            )
            self.forward.__kwdefaults__ = function.__kwdefaults__


def capture(model: Any, args: Sequence[Any], dynamic_shapes: Any) -> Captured:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise ArgumentError(
                "An ExportedProgram has its dynamic shapes already. Leave them out."
            )
        _assume_again(model)
        return _captured(model)
    if not callable(model):
        raise ArgumentError(f"The model must be callable, and is a {type(model).__name__}.")
    if not isinstance(args, tuple | list):
        raise ArgumentError(
            f"args must be a tuple of the model's inputs, not {type(args).__name__}."
        )
    model = getattr(model, "_orig_mod", model)  # It may be compiled.
    module = model if isinstance(model, torch.nn.Module) else _Calling(model)
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # It knows tensors by identity.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, (*args,))
    # A runner's inputs are dense and apart. Tracing would count on whatever the examples are.
    dense = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(**_DENSE), (*args,))

    def traced() -> Captured:
        with torch.no_grad():
            return _captured(torch.export.export(module, dense, dynamic_shapes=dynamic_shapes))

    try:
        return traced()
    except SlangError:
        raise
    except Exception as error:
        if getattr(error, "error_type", None) in _BAD_SHAPES:
            raise ArgumentError(str(error)) from error
        first = error
    # Tracing stops at the first thing that it cannot follow. The others are behind it.
    with refusals.Guessing() as guessing:
        try:
            captured = traced()
        except Exception as error:
            raise refusals.error_for([*guessing.refused, refusals.of_tracing(error)]) from first
    captured.refused[:0] = guessing.refused or [refusals.of_tracing(first)]
    return captured


def _assume_again(program: ExportedProgram) -> None:
    """One that was saved and loaded has what tracing assumed only as a check of real inputs."""
    examples = {x.name: x.meta.get("val") for x in program.graph.find_nodes(op="placeholder")}
    specs = program.graph_signature.input_specs
    inputs = [examples[each.arg.name] for each in specs if each.kind is InputKind.USER_INPUT]
    if program._guards_code and (check := getattr(program.module(), "_guards_fn", None)):
        check(*inputs)


def _captured(program: ExportedProgram) -> Captured:
    refused = [*refusals.in_graph(program.graph_module)]
    module = copy.deepcopy(program.graph_module)
    graph, signature = module.graph, program.graph_signature
    tensors: dict[Any, Any] = {**program.state_dict, **program.constants}
    weights, inputs, by_target, distinct = {}, [], {}, dict[object, Node]()
    for spec, node in zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True):
        by_target[spec.target or node.name] = node
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(Port(node.name, node.meta.get("val")))
        elif not torch.is_tensor(tensor := tensors.get(spec.target)):
            raise refusals.error_for(
                [*refused, Refusal(f"{node.name} is neither a tensor nor a number")]
            )
        elif tensor.is_meta:
            raise ArgumentError(f"{spec.target} is on the meta device. Load the weights first.")
        elif (first := distinct.setdefault(_identity(tensor), node)) is node:
            weights[str(spec.target)] = tensor.detach()
        else:
            node.replace_all_uses_with(first)
            graph.erase_node(node)
            by_target[spec.target] = first

    results = _return_tensors(graph, signature.output_specs, by_target)
    structures = program.call_spec.in_spec, program.call_spec.out_spec
    sizes = _sizes(inputs, program)
    named = [*map(Port, _names(structures[1], len(results)), results)]
    conditions = [*_conditions(inputs, {size.symbol for size in sizes})]
    _forget_examples(module)
    return Captured(module, weights, inputs, named, structures, sizes, conditions, refused)


def _return_tensors(
    graph: Graph, specs: Sequence[OutputSpec], placeholders: Mapping[Any, Node]
) -> list[Any]:
    """Makes it return dense copies of its tensors. Returns an example of each of its results."""
    output, results, returned, writes = graph.output_node(), [], [], []
    with graph.inserting_before(output):
        nodes: Any = output.args[0]
        for spec, node in zip(specs, nodes, strict=True):
            example = node.meta["val"] if isinstance(node, Node) else node
            is_result = spec.kind is OutputKind.USER_OUTPUT
            results += [example] if is_result else []
            if torch.is_tensor(example):
                own = graph.call_function(aten.clone.default, (node,), _DENSE)
                returned += [own] if is_result else []
                writes += [] if is_result else [(placeholders[spec.target], own)]
        for each in writes:  # A functional program returns these.
            graph.call_function(aten.copy_.default, each)
    output.args = (tuple(returned),)
    return results


def _identity(tensor: torch.Tensor) -> object:
    """Tied weights are one."""
    if type(tensor.data) is not torch.Tensor or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _names(structure: pytree.TreeSpec, count: int) -> Iterator[str]:
    tree = pytree.tree_unflatten([*range(count)], structure)
    return (f"result{pytree.keystr(path)}" for path, _ in pytree.tree_leaves_with_path(tree))


def _numbers(inputs: Sequence[Port]) -> Iterator[tuple[str, torch.SymInt]]:
    for name, example in inputs:
        if isinstance(example, torch.SymInt):
            yield name, example
        for axis, length in enumerate(example.shape) if torch.is_tensor(example) else ():
            if isinstance(length, torch.SymInt):
                yield f"{name}.shape[{axis}]", length


def _sizes(inputs: Sequence[Port], program: ExportedProgram) -> list[Size]:
    """Each symbol is named after its first axis."""
    sizes: dict[sympy.Symbol, Size] = {}
    for name, number in _numbers(inputs):
        length = symbolic(number)
        if len(length.free_symbols) != 1 or (symbol := min(length.free_symbols)) in sizes:
            continue
        shift, step = length.subs(symbol, 0), length.diff(symbol)
        if step.is_Integer and step > 0:
            declared = program.range_constraints[symbol]
            example = (number.node.hint - shift) // step
            low = max(declared.lower, sympy.ceiling((1 - shift) / step))
            high = declared.upper if declared.upper.is_Integer else max(_LARGEST_SIZE, example)
            sizes[symbol] = Size(name, symbol, *map(int, (low, high, example, step, shift)))
    for name, number in _numbers(inputs):
        if symbolic(number).free_symbols - sizes.keys():
            raise ArgumentError(f"{name} is {number}. Declare it as a Dim, or a multiple of one.")
    return [*sizes.values()]


def assumptions(sizes: Any, symbols: set[sympy.Symbol]) -> Iterator[sympy.Basic]:
    """What a `ShapeEnv` has been told to assume of these symbols."""
    deferred = (each for asserts in sizes.deferred_runtime_asserts.values() for each in asserts)
    return (x.expr for x in (*sizes.guards, *deferred) if x.expr.free_symbols <= symbols)


def _conditions(inputs: Sequence[Port], symbols: set[sympy.Symbol]) -> Iterator[sympy.Basic]:
    for _, number in [*_numbers(inputs)][:1]:
        sizes = number.node.shape_env
        replaced = map(sizes.replace, assumptions(sizes, {*sizes.var_to_range}))
        yield from (
            x for x in dict.fromkeys(replaced) if x.free_symbols and x.free_symbols <= symbols
        )


def _forget_examples(module: GraphModule) -> None:
    """It will be traced again, with other symbols, and on the CPU wherever the model was."""
    for part in (each for each in module.modules() if isinstance(each, GraphModule)):
        for node in part.graph.nodes:
            for key in ("val", "example_value", "tensor_meta", "unbacked_bindings"):
                node.meta.pop(key, None)
            node.args, node.kwargs = torch.fx.node.map_aggregate(
                (node.args, node.kwargs), lambda x: _CPU if isinstance(x, torch.device) else x
            )
        part.recompile()
