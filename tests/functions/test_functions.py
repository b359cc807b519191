"""Users' Slang functions: values and derivatives against PyTorch twins, eager and compiled."""

import collections

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, assert_same, counting, outcome, present
from torch import nn
from torch.autograd import forward_ad

import slang_inductor as si

SOURCE = (ROOT / "tests/data/functions.slang").read_text()


@pytest.fixture
def module(target):
    return target.load(SOURCE)


def polar(p, weight):
    quadrant = (p[..., 0] < 0).int() + 2 * (p[..., 1] < 0).int()
    return p.norm(dim=-1), p[..., 1].atan2(p[..., 0]), quadrant, weight * p[..., 0]


def bezier(p, t):
    t = t[..., None]
    return sum(k * (1 - t) ** (3 - i) * t**i * p[..., i, :] for i, k in enumerate((1, 3, 3, 1)))


# Each has its twin, and the shapes of its arguments.
TWINS = {
    "swish": (F.silu, [(5, 7)]),
    "huber": (lambda x, y: F.huber_loss(*torch.broadcast_tensors(x, y), "none"), [(4, 1), (6,)]),
    "turn": (lambda m, v: (m * v[..., None, :]).sum(-1), [(5, 1, 2, 3), (4, 3)]),
    "polar": (polar, [(9, 2), (9,)]),
    "polynomial": (lambda c, x: c[0] + x * (c[1] + x * (c[2] + x * c[3])), [(4,), (30,)]),
    "bezier": (bezier, [(4, 2), (3, 10)]),
    "network": (lambda a, b, x: (x @ a[:, :2].T + a[:, 2]).tanh() @ b, [(8, 3), (8,), (20, 2)]),
}


def draw(target, *shapes, dtype=torch.float32):
    return [torch.randn(s, dtype=dtype).to(target.device).requires_grad_() for s in shapes]


def check(target, fn, twin, *args, own_kernel=False, **how):
    """Eagerly and compiled."""
    expected = outcome(twin, target.copy(args))
    with target.launching():
        assert_same(outcome(fn, target.copy(args)), expected)
    with target.launching() if own_kernel else target.proving():
        assert_same(outcome(target.compile(fn, **how), target.copy(args)), expected)


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.dealt
def test_values_and_gradients(target, module, name):
    twin, shapes = TWINS[name]
    function = getattr(module, name)
    check(
        target, lambda *x: function(*x), twin, *draw(target, *shapes), own_kernel=name == "network"
    )


@pytest.mark.dealt
@pytest.mark.parametrize("name", TWINS)
def test_gradcheck_in_both_modes(target, module, name):
    inputs = draw(target, *TWINS[name][1], dtype=torch.float64)
    with target.launching():
        assert torch.autograd.gradcheck(
            getattr(module, name), inputs, check_forward_ad=True, nondet_tol=1e-12, fast_mode=True
        )


@pytest.mark.quick
def test_sliced_transposed_and_empty_inputs(target, module):
    def through(turn):
        return lambda m, v: (turn(m.transpose(1, 2)[1::2], v.t()[2:5]), turn(m.mT[:0], v[:, 0]))

    check(target, through(module.turn), through(TWINS["turn"][0]), *draw(target, (6, 3, 2), (3, 7)))


def test_between_eager_layers_with_repeated_backwards(target, module):
    class Layer(nn.Module):
        def __init__(self, fn):
            super().__init__()
            self.fn = fn

        def forward(self, x):
            return self.fn(x)

    first, second = nn.Linear(4, 6).to(target.device), nn.Linear(6, 3).to(target.device)
    x, y = draw(target, (5, 4), (5, 3))

    def gradients(activation, loss):
        total = loss(nn.Sequential(first, Layer(activation), second)(x), y).sum()
        wanted = [x, y, first.weight, second.bias]
        return [torch.autograd.grad(total, wanted, retain_graph=True) for _ in range(2)]

    expected = gradients(F.silu, TWINS["huber"][0])
    with target.launching():
        assert_same(gradients(module.swish, module.huber), expected)
    with target.proving():
        compiled = (
            target.compile(lambda x: module.swish(x)),
            target.compile(lambda *x: module.huber(*x)),
        )
        assert_same(gradients(*compiled), expected)


@pytest.mark.dealt
@pytest.mark.parametrize("name", ["polynomial", "bezier", "network"])
@pytest.mark.parametrize("compiled", [False, True])
def test_fits_converge(target, module, name, compiled):
    function, (twin, shapes) = getattr(module, name), TWINS[name]
    *truth, _ = draw(target, *shapes)
    *parameters, _ = draw(target, *shapes)
    x = torch.rand(shapes[-1]).to(target.device)
    wanted = twin(*truth, x).detach()

    def loss(*parameters):
        return (function(*parameters, x) - wanted).square().mean()

    loss = target.compile(loss) if compiled else loss
    optimizer, history = torch.optim.Adam(parameters, lr=0.1), []
    with target.launching():
        for _ in range(300):
            optimizer.zero_grad()
            history.append(loss(*parameters))
            history[-1].backward()
            optimizer.step()
    assert history[-1] < 1e-3 * history[0]


@pytest.mark.quick
def test_structs_numbers_and_parameters_without_gradients(target, module):
    Reordered = collections.namedtuple("Reordered", "falloff gain distance colour")

    def fn(colour, distance, gain, albedo, on):
        lights = [
            {"colour": colour, "distance": distance, "gain": gain, "falloff": 1},
            Reordered(falloff=0, gain=1, distance=0.5, colour=(1.0, 2.0, 3.0)),
        ]
        lit = module.shine(lights, albedo, on=on, bounces=3)
        return lit.colour, lit.bright

    def twin(colour, distance, gain, albedo, on):
        first = colour * (gain.detach() / distance**2)[..., None]
        result = (first + colour.new_tensor([1, 2, 3])) * albedo.detach() * 6
        return result, on & (result[..., 0] > 0)

    inputs = draw(target, (3,), (7,), (7,), ())
    check(target, fn, twin, *inputs, torch.arange(7) < 5)


def test_custom_and_nested_derivatives(target, module):
    def fn(x):
        return module.quantise(x), module.late(x), module.slope(x)

    def twin(x):
        s, through = x.sigmoid(), x - x.detach()
        return x.detach().floor() + 2 * through, x.detach() + 5 * through, s + x * s * (1 - s)

    [x] = draw(target, (9,))
    check(target, fn, twin, x)
    assert_same(torch.func.jvp(module.quantise, (x,), (x,))[1], 3 * x)


def test_forward_mode_is_never_zero(target, module):
    x, tangent = (each.detach() for each in draw(target, (9,), (9,)))
    expected = torch.func.jvp(F.silu, (x,), (tangent,))
    with target.proving():
        compiled = target.compile(
            lambda x, t: torch.func.jvp(lambda x: module.swish(x), (x,), (t,))
        )
        assert_same(compiled(x, tangent), expected)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        assert_same(tuple(forward_ad.unpack_dual(module.swish(dual))), expected)
        with pytest.raises(RuntimeError, match=r"tangent|jvp|forward AD"):
            target.compile(lambda x: module.swish(x))(dual)
    for jacobian in (torch.func.jacfwd, torch.func.jacrev):
        assert_same(jacobian(module.swish)(x), jacobian(F.silu)(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.dealt
def test_halves_compute_in_float32(target, module, dtype):
    def twin(v):
        return v.float().prod(-1).to(dtype), F.silu(v.float()).to(dtype)

    check(
        target,
        lambda v: (module.size(v), module.swish(v)),
        twin,
        *draw(target, (9, 3), dtype=dtype),
    )


def test_overloads_namespaces_and_halves(target, module):
    def fn(v):
        return (
            module.size(v[:, :2]),
            module.colour.luma(v.detach()),
            module.halve(v.detach().half()),
        )

    def twin(v):
        return (
            v[:, 0] * v[:, 1],
            v.detach() @ v.new_tensor([0.25, 0.5, 0.25]),
            v.detach().half() / 2,
        )

    check(target, fn, twin, *draw(target, (9, 3)))


def test_built_in_functions_have_cs_special_cases(target, module):
    def twin(x, y):
        return torch.stack([x**y, x.sin(), y.log(), x.exp()], -1)

    x, y = torch.tensor([-1.0, -2, 0, 1e9, 3]), torch.tensor([2.0, 3, 0, 1, -1])
    check(target, lambda x, y: module.functions(x, y), twin, x, y)
    x, y = (each.abs() for each in draw(target, (99,), (99,)))
    quick = target.load(SOURCE, fast_math=True).functions(x, y)
    assert_same(quick, twin(x, y))
    assert not torch.equal(quick, module.functions(x, y)) or target.name == "cpu"


def test_views_and_waves_get_kernels_of_their_own(target, module):
    table, at = (
        torch.arange(8.0, device=target.device)[::2],
        torch.tensor([3, 0, 4, -1]).to(target.device),
    )
    report = si.explain(
        lambda: (module.lookUp(table, at), module.firstLane(table)), options={"target": target.name}
    )
    assert sorted(each.reason.partition(": ")[2] for each in report.fallbacks) == [
        "it indexes whole tensors",
        "its threads work together",
    ]
    assert module.lookUp(table, at).tolist() == [6, 0, 0, 0]
    lanes = target.runtime.description.subgroup_size
    assert_same(module.firstLane(table), table + 1 if lanes == 1 else torch.full_like(table, lanes))
    with pytest.raises(IndexError, match=r"lookUp went outside table, whose shape is \(4,\)"):
        target.load(SOURCE, debug=True).lookUp(table, at)
    module.scribble(table, at)
    assert table.tolist() == [1, 2, 4, 1]


def test_a_kernel_of_its_own_follows_the_graph_to_vulkan(vulkan):
    module, table = si.load_source(SOURCE), torch.arange(4.0, device=vulkan.device)
    with vulkan.launching() as counted:
        assert vulkan.compile(lambda at: module.lookUp(table, at))(table.int()).tolist() == [
            0,
            1,
            2,
            3,
        ]
    assert counted["submits"] == 1


@pytest.mark.dealt
@pytest.mark.parametrize("name", ["swish", "polar", "network"])
def test_opcheck(target, name):
    op = getattr(si.load_source(SOURCE), name).op
    with target.launching():
        results = torch.library.opcheck(op, draw(target, *TWINS[name][1]), {"target": target.name})
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_other_backends(cpu, backend):
    module, inputs = cpu.load(SOURCE), draw(cpu, (4, 2), (9,))
    with counting() as counted:
        compiled = torch.compile(
            lambda p, t: module.bezier(p * 2, t).sin(), backend=backend, fullgraph=True
        )
        actual = outcome(compiled, cpu.copy(inputs))
    assert_same(actual, outcome(lambda p, t: bezier(p * 2, t).sin(), cpu.copy(inputs)))
    assert counted["launches"] == 2


def test_a_missing_derivative_is_an_error(target, module):
    [x] = draw(target, (3,))
    for fn in (module.plain, target.compile(lambda x: module.plain(x))):
        result = fn(x)
        assert_same(result, 2 * x)
        with pytest.raises(si.SlangError, match=r"derivative of plain.*\[Differentiable\]"):
            result.sum().backward()
    with pytest.raises(si.SlangError, match="derivative of plain"):
        torch.func.jvp(module.plain, (x,), (x,))
    [gradient] = torch.autograd.grad(module.swish(x).sum(), x, create_graph=True)
    with pytest.raises(si.SlangError, match="second derivative of swish"):
        gradient.sum().backward()


def test_numbers_at_the_ends_of_their_types(cpu):
    module = cpu.load("float f(uint64_t a, int8_t b, float c) { return float(a >> 62) + b + c; }")
    assert module.f(2**64 - 1, -128, 0.5) == -124.5 and module.f(0, 127, 1e39) == torch.inf
    for a, b in [(2**64, 0), (-1, 0), (0, 128), (0, -129)]:
        with pytest.raises(si.SlangError, match="so it must be from"):
            module.f(a, b, 0)


ONES = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.plain(ONES.double()), "x is a float, so it must be torch.float32, and is"),
        (lambda m: m.plain(ONES.long()), "x is a float, so it must be torch.float32"),
        (
            lambda m: m.turn(ONES, ONES),
            r"m is a matrix<float,2,3>, so its shape must end in \(2, 3\)",
        ),
        (lambda m: m.colour.luma(ONES[0, 0]), r"c is a vector<float,3>.*and is \(\)"),
        (
            lambda m: m.huber(ONES, ONES[:, 0]),
            r"do not broadcast. They are \(4, 3\) of x, \(4,\) of y",
        ),
        (lambda m: m.huber(ONES, z=1), r"huber takes \(x, y\), and there is no z"),
        (lambda m: m.huber(ONES), "y is missing"),
        (lambda m: m.huber(ONES, ONES.to("meta")), "y is on meta, and must be on cpu like x"),
        (lambda m: m.plain("1"), "x needs a Python float where it has a str"),
        (lambda m: m.shine([{}, {}], 1, 1, True), r"lights\[0\] takes .* colour is missing"),
        (lambda m: m.lookUp(ONES, 0.5), "at needs a Python int"),
        (lambda m: m.lookUp(ONES.view(1, 1, 1, 1, 4, 3), 0), "table is a view, of at most 5"),
        (lambda m: m.lookUp(ONES, 2**40 + 5), "at is of type int, so it must be from -2147483648"),
        (lambda m: m.plain(ONES.to_sparse()), "x must be a dense tensor, and is torch.sparse_coo"),
        (lambda m: m.passBack(1), "passBack cannot be called|takes"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(si.SlangError, match=message):
        call(present("cpu").load(SOURCE))
