"""The Slang types that hold a reduction or a scan in progress."""

from slang_inductor.codegen.printing.expressions import application, convert, literal, value_type
from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.ir import Apply, Constant, DType, Reduce, Scan

# For each kind: its type in reductions.slang, and that type's fields.
_REDUCTIONS = {
    "sum": ("Sum", "value"),
    "prod": ("Product", "value"),
    "max": ("Maximum", "value"),
    "min": ("Minimum", "value"),
    "xor_sum": ("Parity", "value"),
    "argmax": ("ArgMax", "value", "index"),
    "argmin": ("ArgMin", "value", "index"),
    "welford": ("Welford", "mean", "squares", "count"),
    "softmax": ("Softmax", "peak", "sum"),
}


def type_name(at: int, state: Reduce | Scan) -> str:
    if isinstance(state, Scan):
        return f"Scan{at}"
    arguments = state.dtypes if state.kind.startswith("arg") else state.dtypes[:1]
    return f"{_REDUCTIONS[state.kind][0]}<{', '.join(map(value_type, arguments))}>"


def size(state: Reduce | Scan) -> int:
    """In bytes, with padding."""
    return len(state.dtypes) * max(4, *(dtype.itemsize for dtype in state.dtypes))


def _held(dtype: DType) -> DType:
    """States are shuffled as 32-bit words, which a bool is not."""
    return DType.INT32 if dtype is DType.BOOL else dtype


def field(text: str, state: Reduce | Scan, position: int) -> str:
    if isinstance(state, Reduce):
        return f"{text}.{_REDUCTIONS[state.kind][1 + position]}"
    dtype = state.dtypes[position]
    access = f"{text}.field{position}"
    return f"({convert(access, DType.INT32, dtype)})" if dtype is DType.BOOL else access


def scan_item(at: int, scan: Scan, fields: list[str]) -> str:
    pairs = zip(fields, scan.dtypes, strict=True)
    return f"Scan{at}({', '.join(convert(text, dtype, _held(dtype)) for text, dtype in pairs)})"


def define_scan(out: Writer, at: int, scan: Scan) -> None:
    positions = range(len(scan.dtypes))
    out.modules.add("group")
    with out.block(f"struct Scan{at} : IMergeable"):
        for position, dtype in enumerate(scan.dtypes):
            out.line(f"{value_type(_held(dtype))} field{position};")
        shuffled = ", ".join(f"shuffle(field{position}, thread)" for position in positions)
        out.line(f"This of(int thread) {{ return {{ {shuffled} }}; }}")
        with out.block("This merge(This later)"):
            values = scan.combiner.values
            names = [field(side, scan, n) for side in ("this", "later") for n in positions]
            for value in values[len(names) :]:
                if isinstance(value, Constant):
                    names.append(literal(value.dtype, value.value))
                    continue
                assert isinstance(value, Apply)
                text = application(out, value, values, [names[used] for used in value.operands])
                names.append(f"{value.op}{len(names)}")
                out.line(f"let {names[-1]} = {text};")
            out.line(f"return {scan_item(at, scan, [names[n] for n in scan.combiner.results])};")
    out.line()
