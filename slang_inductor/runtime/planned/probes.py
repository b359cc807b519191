"""Small kernels that test what we rely on, since an API's queries do not tell what a driver does.

Each function takes a device, and names those of its tests that the device fails.
"""

import struct

import numpy as np
import torch

from slang_inductor.codegen.shader import Shader
from slang_inductor.description import Fragment
from slang_inductor.ir import DType
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.interface import Entry
from slang_inductor.runtime.planned.transport import Job, Transfer
from slang_inductor.stats import uncounted

_SOURCE = """{preamble}
#ifdef D3D12
import bound;
import launch;
struct Words
{{
    uint64_t start;
    __subscript(uint at) -> uint
    {{
        get {{ return Word<>(start, 4 * at).load<uint>(); }}
        [nonmutating] set {{ Word<>(start, 4 * at).store(newValue); }}
    }}
}}
#define PARAMETER Passed<Words> passed
#define WORDS passed.get()
#else
struct Arguments {{ uint* words; }}
#define PARAMETER Arguments* args
#define WORDS args.words
#endif
[shader("compute")] [numthreads({threads}, 1, 1)]
void probe(uniform PARAMETER, uint3 id : SV_DispatchThreadID)
{{
    let words = WORDS;
    {body}
}}
"""


def _run(
    device: PlannedDevice,
    preamble: str,
    body: str,
    words: np.ndarray,
    threads: int,
    groups: int = 1,
) -> np.ndarray:
    """Returns the words as the body has left them."""
    content = torch.tensor(words.view(np.int32), device=device.torch_device)
    with uncounted():
        source = _SOURCE.format(preamble=preamble, threads=threads, body=body)
        [pipeline] = device.load([Shader("probe", source, threads)])
        room = device.exclusively(device.heaps.allocate, content.nbytes)
        recording = device.record([Entry(pipeline, False, 0, (groups, 1, 1))], table_bytes=8)
        job = Job(recording, lambda _: struct.pack("Q", room.address))
        transfers = [Transfer(content, range(content.nbytes), room, 0)]
        device.run(transfers, job, transfers)
    return content.cpu().numpy().view(words.dtype)


def loops(device: PlannedDevice) -> list[str]:
    """The drivers that it is meant to catch cannot copy a struct either, so it uses no library."""
    body = "uint count = 0; while (count < words[1]) count += words[2]; words[0] = count;"
    count, limit, _ = _run(device, "", body, np.array([0, 70_000, 1], np.uint32), 1)
    return ["long loops"] * int(count != limit)


_POINTS = 2048
_ARITHMETIC = f"""
    let x = asfloat(words[id.x]);
    let y = asfloat(words[{_POINTS} + id.x]);
    let special = asfloat(words[2 * {_POINTS} + id.x]);
    let near = asfloat(words[3 * {_POINTS} + id.x]);
    let half_ = words[4 * {_POINTS} + id.x];
    float results[] = {{
        math.fma(x, y, -(x * y)), math.divide(x, y), math.sqrt(x), math.sin(x),
        special * 0.0 + minus(special, special), special != special ? 1.0 : special > x ? 2.0 : 3.0,
        Float16.decode(half_), asfloat(Float16.encodePair(near, near)),
    }};
    [unroll] for (int i = 0; i < 8; i++) words[i * {_POINTS} + id.x] = asuint(results[i]);
"""


def _same(found: np.ndarray, wanted: np.ndarray) -> bool:
    bits_agree = found.view(np.uint32) == wanted.astype(np.float32).view(np.uint32)
    return bool((bits_agree | np.isnan(found) & np.isnan(wanted)).all())


@np.errstate(all="ignore")
def arithmetic(device: PlannedDevice) -> list[str]:
    draws = np.random.default_rng(0)
    x, y = draws.uniform(1, 4000, (2, _POINTS)).astype(np.float32)
    # Whole quotients, such as 287 / 41, which a caller may truncate.
    y[::2] = draws.integers(1, 64, _POINTS // 2)
    x[::2] = y[::2] * draws.integers(1, 64, _POINTS // 2)
    special = np.resize(np.array([np.nan, np.inf, -np.inf, 1], np.float32), _POINTS)
    # Every exponent, with zeros, subnormals, infinities and NaN. Then ties, and their neighbours.
    halves = (np.arange(_POINTS) * 32 + np.arange(_POINTS) % 32).astype(np.uint16)
    widened, following = (each.view(np.float16).astype(np.float32) for each in (halves, halves + 1))
    ties = ((widened + following) / 2).view(np.int32)
    near = (ties + draws.integers(-1, 2, _POINTS, np.int32)).view(np.float32)
    near[:4] = 65519, 65520, -1e9, np.inf

    words = np.zeros((8, _POINTS), np.float32)
    words[:5] = x, y, special, near, halves.astype(np.uint32).view(np.float32)
    found = _run(device, "import elements; import math;", _ARITHMETIC, words, 64, _POINTS // 64)
    sines = np.sin(x.astype(np.float64))
    passed = {
        "fused multiply-add": _same(found[0], x.astype(np.float64) * y - x * y),
        "division and square roots": _same(found[1], x / y) and _same(found[2], np.sqrt(x)),
        "trigonometry": (abs(found[3] - sines) <= 3 * np.spacing(abs(found[3]))).all(),
        "NaN and infinities": _same(found[4], special * 0)
        and _same(found[5], np.resize([1, 2, 3, 3], _POINTS)),
        "widening of float16": _same(found[6], widened),
        "rounding to float16": _same(
            found[7].view(np.float16).astype(np.float32), near.astype(np.float16).repeat(2)
        ),
    }
    return [name for name, has_passed in passed.items() if not has_passed]


def doubles(device: PlannedDevice) -> list[str]:
    """Rounding relies on a sum that is not reordered."""
    if not device.description.has_float64:
        return []
    body = "words[0] = asuint(float(math.round(double(asfloat(words[0])))));"
    [found] = _run(device, "import math;", body, np.array([2.75], np.float32), 1)
    return ["doubles"] * int(found != 3)


def subgroups(device: PlannedDevice) -> list[str]:
    """A scan crosses subgroups, and is right only if they number and shuffle as we assume."""
    if (size := device.description.subgroup_size) == 1:
        return []
    threads = min(2 * size, device.description.max_threads)
    body = f"""
        let thread = threadIndex();
        Sum<int> items[] = {{ {{ int(words[thread]) }} }};
        var carry = items[0];
        scanAcross<Sum<int>, {threads}, {threads}, 1>(items, carry, true, thread);
        words[thread] = uint(items[0].value);
    """
    terms = np.arange(1, threads + 1, dtype=np.int32) ** 2
    found = _run(device, "import group; import launch; import reductions;", body, terms, threads)
    return ["subgroups"] * (not np.array_equal(found, terms.cumsum()))


def matrices(device: PlannedDevice) -> list[str]:
    fragments = device.description.fragments
    return [f"{each.dtype} matrices" for each in fragments if not _multiplies(device, each)]


def _multiplies(device: PlannedDevice, fragment: Fragment) -> bool:
    """The threads of a subgroup must also share the sums evenly, with no element to spare."""
    m, n, k, threads = fragment.m, fragment.n, fragment.k, device.description.subgroup_size
    a, b = (np.random.default_rng(0).integers(-9, 9, shape) for shape in ((m, k), (k, n)))
    operands, words = np.append(a, b).astype(np.float32), np.zeros((m + n) * k + m * n, np.float32)
    is_half = fragment.dtype is DType.FLOAT16
    packed = operands.astype(np.float16) if is_half else operands.view(np.float16)[1::2]
    words.view(np.float16)[: packed.size] = packed
    element = "half" if is_half else "BFloat16"

    def matrix(element: str, rows: int, columns: int, use: str) -> str:
        return f"CoopMat<{element}, MemoryScope.Subgroup, {rows}, {columns}, Use.Matrix{use}>"

    preamble = f"""
        using namespace linalg;
        typealias Use = CoopMatMatrixUse;
        typealias Sums = {matrix("float", m, n, "Accumulator")};
        static const CoopMatMatrixLayout BY_ROW = CoopMatMatrixLayout.RowMajor;
        groupshared uint4 quads[{words.size // 4}];
    """
    body = f"""
        let memory = (uint4*)words;
        for (uint i = id.x; i < {packed.size // 8}; i += {threads}) quads[i] = memory[i];
        GroupMemoryBarrierWithGroupSync();
        let a = {matrix(element, m, k, "A")}.Load<BY_ROW>(quads, 0, {k // 8});
        let b = {matrix(element, k, n, "B")}.Load<BY_ROW>(quads, {m * k // 8}, {n // 8});
        let sums = coopMatMulAdd<float, false>(a, b, Sums(float(Sums.GetLength())));
        sums.Store<BY_ROW>(quads, {packed.size // 8}, {n // 4});
        GroupMemoryBarrierWithGroupSync();
        for (uint i = id.x; i < {m * n // 4}; i += {threads})
            memory[i] = quads[{packed.size // 8} + i];
    """
    found = _run(device, preamble, body, words, threads)[: m * n].reshape(m, n)
    return np.array_equal(found, a @ b + m * n / threads)


ALL = (loops, arithmetic, subgroups, matrices)
