"""Code in SlangPy's style: tensors, writes, ways to call, textures and cooperative vectors."""

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, absent, assert_same, outcome, present, whole

import slang_inductor as si
from slang_inductor.functions import pointwise
from slang_inductor.toolchain.cuda import CudaToolchain

SOURCE = (ROOT / "tests/data/resources.slang").read_text()
LINEAR = {"filter": "linear", "address": "clamp"}


@pytest.fixture
def module(target):
    with torch.device(target.device), target.launching():
        yield target.load(SOURCE, defines=target.limits)


@pytest.mark.dealt
def test_only_what_is_written_is_copied_back(target, module):
    colours, spare = torch.randn(3, 4, 2).permute(2, 1, 0), whole(2, 4, 3).half()
    bodies = [torch.randn(4, 11), torch.randn(8, 11)[::2]]

    def call(room, moved, counts):
        module.shuffle(si.grid((2, 4)), colours, bodies, spare, room[:, 1::2, 1:], moved, counts)

    image = torch.cat([colours + spare, F.pad(colours[1:, 1:, 2:], (0, 0, 0, 1, 0, 1))], -1)
    for fn in (call, target.compile(call)):
        room, moved, counts = torch.zeros(2, 8, 5), torch.zeros(4, 11), torch.ones(2).int()
        fn(room, moved, counts)
        assert_same([room[:, 1::2, 1:], counts.tolist()], [image, [5, 5]])
        assert_same(moved, torch.cat([bodies[1][:, :6], bodies[0][:, 8:9], bodies[1][:, 7:]], 1))
        assert not room[:, ::2].any() and not room[..., 0].any()
        assert min(x._version for x in (room, moved, counts)) > 0 == spare._version


@pytest.mark.dealt
def test_gradients_of_shared_and_batched_tensors(module):
    def ours(weights, biases, gains, x):
        return module.layer({"weights": weights.mT, "biases": biases}, gains, x)

    def twin(weights, biases, gains, x):
        t = ((x @ weights + biases[:, None]) * gains[0] / 8 + 0.5).clamp(0, 1)
        return t * t * (3 - 2 * t)

    shapes = (3, 2), (5, 2), (1,), (5, 70, 3)
    weights, biases, gains, x = (torch.randn(each, requires_grad=True) for each in shapes)
    arguments = [weights, biases, gains.detach(), x]
    actual = outcome(lambda w, b, g, x: ours(w, b[:, None], g, x), arguments)
    assert_same(
        actual, outcome(twin, [x.detach().requires_grad_(x.requires_grad) for x in arguments])
    )


@pytest.mark.dealt
def test_gradients_flow_through_writes(target, module):
    def ours(x, y, z):
        y, z = y * 2, z * 3
        module.scatter(si.grid((3,)), x, y, z)
        return y, z

    def twin(x, y, z):
        return (y * 2).slice_scatter(x.prod(1), step=2), (z * 3) ** 2 * x[0, 0]

    inputs = [torch.randn(each, requires_grad=True) for each in ((3, 2), (6,), (3,))]
    expected = outcome(twin, target.copy(inputs))
    for fn in (ours, target.compile(ours)):
        assert_same(outcome(fn, target.copy(inputs)), expected)

    x, y, z = (each.detach() for each in inputs)
    dx, dy, dz = torch.ones(3, 2), torch.ones(6), torch.zeros(3)
    module.scatter.bwds(si.grid((3,)), *map(si.diff_pair, (x, y, z), (dx, dy, dz)))
    assert_same([dx, dy], [1 + x.flip(1), torch.ones(6)])
    with pytest.raises(si.SlangError, match="scatter writes to y, which shares memory with z"):
        module.scatter(si.grid((3,)), inputs[0], y, y)


@pytest.mark.dealt
def test_results_go_where_the_caller_wants_them(target, module):
    def ours(p, weight):
        room, weight = torch.zeros(2, 5, device=p.device), weight * 1
        module.polar(p, room[0], weight, _result=room[1])
        return room, weight

    def twin(p, weight):
        return torch.stack([p[:, 1].atan2(p[:, 0]), p.norm(dim=1)]), weight * p[:, 0]

    inputs = [torch.randn(each, requires_grad=True) for each in ((5, 2), (5,))]
    expected = outcome(twin, target.copy(inputs))
    assert_same(outcome(ours, target.copy(inputs)), expected)
    with target.proving():
        assert_same(outcome(target.compile(ours), target.copy(inputs)), expected)

    weight, gradient = torch.nn.Parameter(torch.ones(4)), torch.arange(4.0)
    module.descend(weight, gradient, 0.5, _inplace=True)
    assert weight.is_leaf and weight.tolist() == [1, 0.5, 0, -0.5] and not gradient.any()
    module.train(si.grid((4,)), si.diff_pair(weight, gradient))
    assert_same(gradient, 2 * weight.detach())
    seed = si.diff_pair(torch.empty(4), torch.ones(4))
    pair = si.diff_pair(weight, gradient)
    target.compile(lambda: module.square.bwds(pair, si.grid((4,)), _result=seed))()
    assert_same(gradient, 4 * weight.detach())


@pytest.mark.dealt
def test_textures(module):
    def twin(image, uv):
        how = {"padding_mode": "border", "align_corners": False}
        return F.grid_sample(image.permute(2, 0, 1)[None], 2 * uv[None, None] - 1, **how)[0, :, 0].T

    image, uv = torch.randn(4, 6, 3, requires_grad=True), torch.rand(50, 2, requires_grad=True)
    actual = outcome(lambda image, uv: module.sample(image, LINEAR, uv), [image, uv])
    assert_same(actual, outcome(twin, [x.detach().requires_grad_() for x in (image, uv)]))
    beyond = torch.tensor([[-0.01, 1.3], [1.99, -0.3]])
    for address, rows, columns in [("wrap", [1, 2], [5, 5]), ("mirror", [2, 1], [0, 0])]:
        texels = module.sample(image, {"filter": "nearest", "address": address}, beyond)
        assert_same(texels, image[rows, columns])

    volume, line, result = torch.randn(2, 3, 4), whole(4, 2).int(), torch.zeros(2, 3, 4, 2)
    module.texels(si.grid((2, 3, 4)), volume, line, {}, result)
    assert_same(result, torch.stack([(volume + volume.roll(-1, 2)) / 2, volume * line[:, 1]], -1))


@pytest.mark.dealt
def test_variables_buffers_and_cooperative_vectors(module):
    table, source, halves, sums = (
        torch.randn(4, 2),
        torch.randn(4),
        torch.randn(4).half(),
        torch.zeros(4),
    )
    gather = module.gather.set(gain=0.5, table=table).constants({"STEPS": 6})
    gather(si.grid((4,)), source, sums, halves)
    assert_same(sums, 3 * table[:, 1] + source + halves)

    x, weights, biases, outer = whole(70, 3), whole(2, 4).half(), whole(2), torch.zeros(2, 3)
    expected = 2 * F.linear(x, weights[:, :3].float(), biases).relu()
    assert_same([module.cooperate(x, weights, biases, outer), outer], [expected, expected.T @ x])


def test_threads_and_groups(module):
    ids, x = torch.zeros(40, dtype=torch.int32), torch.randn(3, 32)
    module.number(ids, _thread_count=37)
    assert ids.tolist() == [1] * 37 + [0] * 3
    assert_same(module.mirror(si.thread_id(), x), x.flip(1))


def test_a_shared_arguments_gradient_is_summed_in_the_kernel(module):
    c, x = whole(2, 1, 3).requires_grad_(), whole(2, 20_000) / 4
    result = module.polynomial(c, x)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        [gradient] = torch.autograd.grad(result, c, torch.ones_like(x))
    assert_same(gradient, torch.stack([(x**n).sum(1, True) for n in range(3)], -1), exact=True)
    assert not any([2, 20_000, 3] in each.input_shapes for each in profile.function_events)


def test_ways_to_call():
    vulkan = present("vulkan")
    module, x = vulkan.load(SOURCE), torch.arange(6.0).view(2, 3)

    def calls(x):
        square, places = module.Square(x * 1), torch.zeros(2, 3, 4, dtype=torch.int32)
        square.grow(1.0)
        grid = si.grid((-1, 3), offset=(10, 0), stride=(1, 2))
        module.places(si.call_id(), grid, si.thread_id(), _result=places)
        return [
            places[1, 2],
            module.twice(x.int()),
            module["twice<float, 2>"](x.T),
            module.shifted(x),
            module.measure(square, 2.0),
            module.Square.corners.map((1, 0))(x),
            module["Square.__init"](x, 1.0).side,
        ]

    places = torch.tensor([2, 11, 4, 5]).int()
    expected = [places, 2 * x.int(), 2 * x.T, 2 - x, 2 * (x + 1) ** 2, 4 * x.T, x + 1]
    with vulkan.launching():
        assert_same(calls(x), expected)
    with vulkan.proving():
        assert_same(vulkan.compile(calls)(x), expected)

    side = x.clone().requires_grad_()
    assert_same(torch.autograd.grad(module.Square(side).area(3.0).sum(), side), (6 * x,))
    assert [module.bits(x.to(each))[0, 0] for each in (torch.half, torch.bfloat16)] == [16, 32]
    narrow = torch.zeros(2, 3, dtype=torch.uint8)
    assert module.next(x.byte()).dtype is torch.int32
    assert module.next(x.byte(), _result=narrow) is narrow and narrow.equal(x.byte() + 1)


def test_slangpys_own_arguments():
    import slangpy

    module = present("vulkan").load(SOURCE)
    places = module.places(slangpy.int2(7, 8), slangpy.grid((1, 2), (5, 6)), slangpy.thread_id())
    assert places.tolist() == [[[7, 5, 6, 0], [7, 5, 7, 1]]]


@pytest.mark.parametrize("first_line", ["", "import slangpy;"])
def test_an_argument_is_written_only_where_the_call_says_so(cpu, first_line):
    source = "void scale(inout float x, out float old, float by = 2) { old = x; x *= by; }"
    module = cpu.load(first_line + source + "void double_(inout float x) { x *= 2; }")
    x, by = torch.ones(2), torch.full((2,), 3.0)
    assert module.double_(x).tolist() == module.double_(x=x).tolist() == [2, 2]
    assert [each.tolist() for each in module.scale(x, by)] == [[3, 3], [1, 1]]
    assert x.tolist() == [1, 1] and by.tolist() == [3, 3]
    assert module.double_(x, _inplace=True) is None and x.tolist() == [2, 2]
    cpu.run(lambda x: module.double_(x, _inplace=True), x)
    assert x.tolist() == [4, 4]


X = torch.ones(3)
REFUSED = """
    import slangpy;
    struct Mixed { float a; half b; }
    struct Holder { Texture2DArray<float> layers; }
    float mixed(Tensor<Mixed, 1> x) { return 0; }
    float held(Holder x) { return 0; }
    float deep(Tensor<float, 6> x) { return 0; }
"""


def test_refusals():
    module, refused = present("cpu").load(SOURCE), present("cpu").load(REFUSED)
    lacking = present("cpu").load("""
        float4 f(Texture2D t, SamplerState s) { return t.GatherRed(s, float2(0)); }""")
    for call, message in [
        (lambda: refused.mixed(X), r"no dtype fits the elements of Tensor<Mixed, ?1>"),
        (lambda: refused.held(X), r"Holder has the field layers.*Take a Texture1D, 2D or 3D"),
        (lambda: refused.deep(X), "has 6 dimensions, and a tensor has from 1 to 5"),
        (lambda: lacking.f(X, {}), r"(?s)in a way that ours lack.*GatherRed"),
        (lambda: module.sample(X, {}, X[:2]), r"shape must be \(any, any, 3\), and is \(3,\)"),
        (lambda: module.sample(X.view(1, 1, 3), {"filter": "cubic"}, X[:2]), "'filter' out of"),
        (lambda: module.square(X, si.call_id()), "the position that it gets has 0 dimensions"),
        (lambda: module.square(X, X.int(), _thread_count=3), "Leave out _thread_count"),
        (lambda: module.square(X, X.int(), _result=X[:1]), r"must be a tensor of shape \(3,\)"),
        (lambda: module.square(X, 0, _result=X.int()), "a float, which torch.int32 cannot hold"),
        (lambda: module.square.bwds(X, 0), "needs the gradient of result"),
        (lambda: module.square.set(lost=1)(X, 0), "no shader parameter 'lost'"),
        (lambda: module.measure({"side": X}, 1.0), "a dict that names one as its '_type'"),
        (lambda: module["twice<float,2>; x"], "is no name of a function"),
    ]:
        with pytest.raises(si.SlangError, match=message):
            call()


def test_debug_reports_a_load_outside_a_tensor():
    with pytest.raises(IndexError, match=r"square went outside x, whose shape is \(3,\)"):
        present("vulkan").load(SOURCE, debug=True).square(X, si.grid((4,)))


def test_it_compiles_for_cuda(cpu):
    try:
        toolchain = CudaToolchain((9, 0), warp_size=32)
    except si.SlangError as error:
        absent("nvrtc", error)
    module = cpu.load(SOURCE)
    forms = [
        getattr(module, name)._overloads[0].form() for name in ("shuffle", "cooperate", "sample")
    ]
    summing = pointwise.Manner(has_needs=True, sums_in_groups=True, reports_faults=False)
    shaders = [pointwise.for_points(each.adapter, 1, False, False) for each in forms[:2]]
    shaders.append(pointwise.for_points(forms[2].reverse().adapter, 1, False, False, summing))
    assert all(toolchain.build(each).startswith(b"\x7fELF") for each in shaders)
