"""Kernels in slang-torch's style, which the user launches."""

import pytest
import torch
from support import ROOT, assert_same, counting

import slang_inductor as si

SOURCE = (ROOT / "tests/data/kernels.slang").read_text()
ROW = {"blockSize": (4, 1, 1), "gridSize": (2, 1, 1)}


@pytest.fixture
def module(target):
    with torch.device(target.device):
        yield target.load(SOURCE, defines=target.limits)


@pytest.mark.quick
def test_every_form_of_a_view(target, module):
    x = torch.arange(5.0)
    for form in (lambda t: t, lambda t: (t,), lambda t: (t, t * 0), module.DiffTensorView):
        whole = torch.full((12,), -1.0)
        with target.launching():
            module.cube(input=form(x), output=form(whole[1:11:2])).launchRaw(**ROW)
        assert whole.tolist() == [-1, 0, -1, 1, -1, 8, -1, 27, -1, 64, -1, -1]


def test_derivatives_leave_the_callers_tensors(target, module):
    x, y, dx, dy = torch.arange(5.0), torch.full((5,), 9.0), torch.ones(5), torch.full((5,), 2.0)
    with target.launching():
        module.cube.bwd(input=(x, dx), output=(y, dy)).launchRaw(**ROW)
    assert_same([dx, y, dy], [1 + 6 * x**2, torch.full((5,), 9.0), torch.full((5,), 2.0)])
    assert x._version == y._version == dy._version == 0 < dx._version
    module.cube.fwd(input=(x, torch.ones(5)), output=(y, dy)).launchRaw(**ROW)
    assert_same([y, dy], [x**3, 3 * x**2])

    weight, d_weight, total = torch.tensor([2.0, 3]), torch.zeros(2), torch.zeros(8)
    module.accumulate(weight=weight, total=total).launchRaw(**ROW)
    module.accumulate.bwd(weight=(weight, d_weight), total=(total, torch.ones(8))).launchRaw(**ROW)
    assert d_weight.tolist() == [24, 16] and total.tolist() == [6] * 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_load_once_overwrites_its_gradient(target, module, dtype):
    x, dx, dy = (
        torch.randn(3, 5).double(),
        torch.ones(3, 5, dtype=dtype),
        torch.randn(3, 5, dtype=dtype),
    )
    with target.launching():
        module.once.bwd((x, dx), 2, (x * 0, dy)).launchRaw((2, 3, 1), (2, 2, 1))
    assert_same(dx, (2 * x.cos() * dy).to(dtype))


@pytest.mark.quick
@pytest.mark.parametrize("dynamic", [False, True])
def test_in_a_compiled_graph_with_autograd(target, dynamic):
    module = target.load(SOURCE)

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = torch.empty_like(x)
            module.cube(input=x, output=y).launchRaw((32, 1, 1), ((len(x) + 31) // 32, 1, 1))
            ctx.save_for_backward(x, y)
            return y

        @staticmethod
        def backward(ctx, dy):
            x, y = ctx.saved_tensors
            dx = torch.zeros_like(x)
            launch = module.cube.bwd(input=(x, dx), output=(y, dy))
            launch.launchRaw((32, 1, 1), ((len(x) + 31) // 32, 1, 1))
            return dx

    def fn(cube, x):
        return (cube(x.sin()) + x).sum()

    compiled = target.compile(lambda x: fn(Cube.apply, x), dynamic=dynamic)
    for size in (70, 200)[: 1 + dynamic]:
        x = torch.randn(size, device=target.device, requires_grad=True)
        with target.proving(fallbacks=["slang_inductor.launch"]):
            results = [compiled(x), fn(Cube.apply, x), fn(lambda x: x**3, x)]
        actual, eager, expected = ([each, *torch.autograd.grad(each, x)] for each in results)
        assert_same([actual, eager], [expected, expected])


def test_structs_vectors_and_matrices(target, module):
    points, image = torch.randn(8, 3), torch.zeros(2, 8, 2)
    rows = ((1, 2, 3), (4.5, 5, 6))
    first = module.Camera(matrix=rows, shift=[1, -2, 3], big=2**63, flip=False)
    second = {"matrix": rows, "shift": (0, 0, 0), "big": 0, "flip": True}
    matrix = torch.tensor(rows).T
    expected = [(points + torch.tensor([1, -2, 3])) @ matrix + 2, (points @ matrix).flip(-1)]

    def launch(scene, image):
        module.project(scene=scene, image=image).launchRaw((8, 1, 1), (1, 2, 1))

    for fn in (launch, target.compile(launch)):
        for scene in (module.Scene([first, second], points), ((tuple(first), second), points)):
            with target.launching():
                fn(scene, image.zero_())
            assert_same(image, torch.stack(expected) + torch.tensor([100, 0]))


def test_ranks_small_elements_and_pointers(target, module):
    five, mask = torch.arange(144).view(2, 3, 4, 2, 3), torch.rand(4, 3, 2).permute(2, 1, 0) > 0.5
    expected, flipped, facts = five.clone(), ~mask, torch.zeros(4, dtype=torch.uint8)
    expected[..., 1, 2] = five[..., 0, 0] + five[..., 1, 0]
    with target.launching():
        module.describe(five, mask, facts).launchRaw((2, 2, 3), (1, 2, 2))
    assert_same([five, mask, facts.tolist()], [expected, flipped, [5, 3, 24, 1]])


def test_atomics(target, module):
    counts, sums = torch.tensor([0, 0, 0, 0, 7, 0, 7], dtype=torch.int32), torch.zeros(2, 2)
    halves, wide = torch.zeros(3).half(), torch.zeros(1, dtype=torch.uint64)
    with target.launching():
        module.tally(counts, sums, halves, wide).launchRaw((33, 1, 1), (30, 1, 1))
    assert counts.tolist() == [sum(range(990)), -989, 989, 255, 4, 1, 9]
    assert sums.tolist() == [[247.5, 247.5], [3, 0]] and halves.tolist() == [330] * 3
    assert wide.tolist() == [990 << 33]


def test_only_what_may_be_written_is_copied_back(target, module):
    first, second, a, b, raw, *listed = tensors = [torch.full((4,), float(n)) for n in range(7)]
    with target.launching() as counted:
        module.route((first, second), a, b, raw, listed, 1).launchRaw((1, 1, 1), (1, 1, 1))
    assert [each._version for each in tensors] == [0, 1, 1, 1, 1, 0, 0]
    assert [second[0], a[0], b[0], raw[1]] == [2, 6, 3, 5]
    assert counted["bytes_from_device"] == (4 * 16 if target.copies else 0)


RARELY = """
void onlyOffVulkan(TensorView<float> o)
{
    __target_switch { case spirv: return; default: o[0] = 1; }
}
[AutoPyBindCUDA] [CUDAKernel]
void rarely(TensorView<float> shape, TensorView<float> grid, TensorView<float> odd,
            TensorView<float> notANumber, TensorView<float> sizes, float x)
{
    if (cudaBlockDim().x / cudaBlockDim().y > 1) shape[0] = 1;
    if (cudaBlockDim().x - cudaBlockDim().z != cudaBlockIdx().z) grid[0] = 1;
#if FLOOR
    odd[0] = 1;
#else
    if (uint64_t(odd.data_ptr()) % 8 != 0) odd[0] = 1;
#endif
    if (x * 0 != 0) notANumber[0] = 1;
    if (sizes.size(0) != sizes.size(1)) sizes[0] = 1;
}
[AutoPyBindCUDA] [CUDAKernel] void switched(TensorView<float> o) { onlyOffVulkan(o); }
"""


def test_no_store_is_dropped_because_the_analysis_took_it_for_dead(target):
    module = target.load(RARELY, defines=target.limits)
    rows = torch.zeros(6, 4, device=target.device)[:, 1:]
    with target.launching():
        module.rarely(*rows[:5], torch.inf).launchRaw((4, 1, 1), (1, 1, 1))
        module.switched(rows[5]).launchRaw((1, 1, 1), (1, 1, 1))
    assert rows[:, 0].tolist() == [1] * 5 + [target.name != "vulkan"]


def test_overlapping_views_share_their_memory(target, module):
    x = torch.arange(10.0)
    with target.launching():
        module.cube(input=x[1::2], output=x[::2]).launchRaw(**ROW)
        module.cube(input=x[:2], output=x[:2]).launchRaw(**ROW)
        module.cube(input=x[:0], output=x[:0]).launchRaw(**ROW)
    assert x.tolist() == [1, 1, 27, 3, 125, 5, 343, 7, 729, 9]


def test_the_users_own_wrapper_and_derivative(target, module):
    a, da, b, db, y = (torch.zeros(8) for _ in range(5))
    with target.launching():
        module.wrapped.bwd(a=(a, (da,)), b=(b, db), output=(y, y + 1)).launchRaw(**ROW)
    assert da.tolist() == [2] * 8 and db.tolist() == [7] * 8


@pytest.mark.quick
def test_waves_and_barriers(target, module):
    data, total = torch.arange(48.0), torch.zeros(1)
    with target.launching():
        module.waves(data, total).launchRaw((64, 1, 1), (1, 1, 1))
    assert total == data.sum()
    module.reverse(data).launchRaw((48, 1, 1), (1, 1, 1))
    assert_same(data, torch.arange(48.0).flip(0))


def test_debug_reports_an_access_outside_a_view(target):
    module, x = target.load(SOURCE, debug=True), torch.ones(8, device=target.device)
    module.cube.bwd(input=x, output=(x * 0, x * 2)).launchRaw(**ROW)
    with pytest.raises(IndexError, match=r"cube went outside output, whose shape is \(7,\)"):
        module.cube(input=x, output=x[:7] * 0).launchRaw(**ROW)


X = torch.ones(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.cube(input=X, out=X), r"cube takes \(input, output\), and there is no out"),
        (lambda m: m.cube(X.double(), X), "input must be torch.float32, and is torch.float64"),
        (lambda m: m.cube((X, X.half()), X), "the derivative of input must be torch.float32"),
        (lambda m: m.cube((X, X, X), X), "input must be a tensor, or a tensor and its derivative"),
        (lambda m: m.cube(X, X.to("meta")), "output is on meta"),
        (lambda m: m.cube(X, X[:1].expand(4)), "output is broadcast"),
        (lambda m: m.cube(X, 1.0), "output must be a tensor, and is a float"),
        (lambda m: m.cube(X, X).launchRaw((4, 1), (1, 1, 1)), "blockSize needs a tuple of 3"),
        (lambda m: m.cube(X, X).launchRaw((64, 32, 1), (1, 1, 1)), "at most 1024 threads"),
        (lambda m: m.cube(X, X).launchRaw((1, 1, 1), (-1, 1, 1)), "gridSize must be within"),
        (lambda m: m.cube(X, X).launchRaw((1, 1, 1), (2**70, 1, 1)), "gridSize must be within"),
        (lambda m: m.cube(X.to_sparse(), X), "input must be a dense tensor"),
        (lambda m: m.route((X, X), X, X, X, [X, X], 2**40 + 5), "which is of type int, so it must"),
        (lambda m: m.waves.bwd(X, X), r"waves has no derivative. Mark it \[Differentiable\]"),
        (lambda m: m.project(([], X), X), "scene.cameras is an array, so it must be a list of 2"),
        (
            lambda m: m.project(([(1, 2, 3, 4)] * 2, X), X),
            r"cameras\[0\].matrix needs a tuple of 2",
        ),
    ],
)
def test_bad_launches(cpu, call, message):
    with counting() as counted, pytest.raises(si.SlangError, match=message):
        call(cpu.load(SOURCE))
    assert not counted["launches"]


TALL = """
[AutoPyBindCUDA] [CUDAKernel] [Differentiable]
void rows(DiffTensorView input, DiffTensorView output)
{
    matrix<float, ROWS, 2> held = matrix<float, ROWS, 2>(input[1] * (input[2] + 1));
    for (int row = 0; row < ROWS; row++)
        held[row] += input[row] - 3;
    let mine = cudaThreadIdx().x;
    output[mine] = (EXPRESSION)[ROWS - 1 - mine][1] * input[mine];
}
"""


@pytest.mark.parametrize("rows", [5, 6])
def test_a_matrix_of_more_than_four_rows(target, rows):
    module = target.load(TALL, defines={"ROWS": rows, "EXPRESSION": "held"})
    x = torch.arange(float(rows), device=target.device, requires_grad=True)
    expected = (x[1] * (x[2] + 1) + x.flip(0) - 3) * x
    y, dx, one_group = torch.zeros_like(x), torch.zeros_like(x), ((rows, 1, 1), (1, 1, 1))
    with target.launching():
        module.rows(x.detach(), y).launchRaw(*one_group)
        module.rows.bwd((x.detach(), dx), (y, torch.ones_like(x))).launchRaw(*one_group)
    assert_same([y, dx], [expected, *torch.autograd.grad(expected.sum(), x)])


def test_vulkan_refuses_to_multiply_such_a_matrix(vulkan):
    product = "mul(held, float2x2(1, 2, 3, 4))"
    module = vulkan.load(TALL, defines={"ROWS": 5, "EXPRESSION": product})
    x = torch.ones(5, device=vulkan.device)
    with pytest.raises(si.SlangError, match="more than 4 rows"):
        module.rows(x, x * 0).launchRaw((5, 1, 1), (1, 1, 1))
