"""What the host does in one call of a program. A buffer or a size is known by its name."""

from __future__ import annotations

from dataclasses import dataclass

# How Python writes each function that a `Formula` may name.
OPERATORS = {
    **{sign: f"({{}} {sign} {{}})" for sign in ("+", "-", "*", "/", "//", "%", "**", "&", "|")},
    **{sign: f"({{}} {sign} {{}})" for sign in ("==", "!=", "<", "<=", ">", ">=", "and", "or")},
    "negate": "(-{})",
    "not": "(not {})",
    "choose": "({1} if {0} else {2})",
    "item": "{}[{}]",
}
FUNCTIONS = (
    *("abs", "float", "int", "max", "min", "round"),
    *("math.ceil", "math.floor", "math.log2", "math.pow", "math.sqrt", "math.trunc"),
    # On tensors. `runtime/linking.py` provides them.
    *("assert_alignment", "assert_size_stride", "assert_size_stride_grouped"),
    "assert_tensor_metadata",
    *("copy_if_misaligned", "resolved"),
)


@dataclass(frozen=True)
class Name:
    """An input, a constant, or what an earlier step assigned."""

    name: str


@dataclass(frozen=True)
class TorchName:
    """Such as `torch.float32`."""

    path: str


@dataclass(frozen=True)
class ListOf:
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Formula:
    """One of `OPERATORS` or `FUNCTIONS`, as in the arithmetic of symbolic sizes."""

    function: str
    operands: tuple[Expression, ...]


@dataclass(frozen=True)
class View:
    """A buffer's memory in another shape. The offset counts elements from the buffer's first."""

    buffer: Expression
    shape: Expression
    strides: Expression
    offset: Expression = 0


@dataclass(frozen=True)
class TorchCall:
    """A call of ATen or of a custom op, such as `torch.ops.aten.sort.stable`."""

    path: str
    arguments: tuple[Expression, ...]
    keywords: tuple[tuple[str, Expression], ...] = ()


@dataclass(frozen=True)
class Python:
    """Code of Inductor's that has no step, such as control flow. Only its own module runs it."""

    text: str


Expression = (
    int
    | float
    | str
    | None
    | tuple
    | Name
    | TorchName
    | ListOf
    | Formula
    | View
    | TorchCall
    | Python
)


@dataclass(frozen=True)
class Allocate:
    name: str
    device: str
    """"cpu", "slang", or "cuda" for the current GPU."""
    dtype: str
    """As torch names it, since ATen has more than the IR."""
    shape: Expression
    strides: Expression


@dataclass(frozen=True)
class Assign:
    name: str
    value: Expression


@dataclass(frozen=True)
class Perform:
    """A call that matters only for what it writes or raises."""

    call: Expression


@dataclass(frozen=True)
class Require:
    condition: Expression
    message: str


@dataclass(frozen=True)
class Free:
    names: tuple[str, ...]


@dataclass(frozen=True)
class Launch:
    """Runs a kernel on torch's memory. A batch lists the arguments of one launch after another."""

    kernel: str
    buffers: tuple[str, ...]
    sizes: tuple[Expression, ...] = ()
    scalars: tuple[Expression, ...] = ()


@dataclass(frozen=True)
class Fetch:
    """Starts a backward: those of these inputs that the forward left on a device get content."""

    buffers: tuple[str, ...]


@dataclass(frozen=True)
class BeginSegment:
    """Takes a heap on the device. `shared` become views of it. The fields follow the segment's."""

    segment: str
    sizes: tuple[Expression, ...] = ()
    borrowed: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunRegion:
    """One submit, with its copies. `scalars` are those of all its kernels."""

    segment: str
    region: int
    copy_in: tuple[str, ...] = ()
    copy_out: tuple[str, ...] = ()
    scalars: tuple[Expression, ...] = ()


@dataclass(frozen=True)
class EndSegment:
    segment: str


@dataclass(frozen=True)
class OnGpu:
    """Makes one CUDA device the current one for its steps."""

    index: int
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Return:
    results: tuple[Expression, ...]


Step = (
    Allocate
    | Assign
    | Perform
    | Require
    | Free
    | Launch
    | Fetch
    | BeginSegment
    | RunRegion
    | EndSegment
    | OnGpu
    | Return
    | Python
)
