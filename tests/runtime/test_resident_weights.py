"""Resident weights under writes that torch does not count, in shared graphs and in subclasses."""

import gc
import random

import torch
from support import absent, assert_same, counting, present, whole
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from wrapped import Doubled

import slang_inductor as si
from slang_inductor.runtime.planned import fingerprints
from slang_inductor.toolchain.cuda import CudaToolchain


def scale(x, weight):
    return x * weight


def copied_in(compiled, x, weight, expected=None):
    """Compares a call with eager's. Returns how many of the weight's bytes it copied."""
    with torch.no_grad(), counting() as counted:
        result = compiled(x, weight)
    assert_same(result, x * weight.detach() if expected is None else expected, exact=True)
    assert counted["launches"] == 1
    return counted["bytes_to_device"] - x.nbytes


def operands(target):
    return (whole(64) + 9).to(target.device), nn.Parameter(whole(64, 64).to(target.device))


def subtract_through_data(weight):
    weight.data -= 1


def write_through_a_vector(weight):
    vector_to_parameters(parameters_to_vector([weight]).detach() + 1, [weight])


def all_but_the_first_column(weight):
    weight.data[:, 1:] += 1


def a_third_of_the_rows(weight):
    weight.data[20:41] += 1


def step_a_twin(weight, **how):
    """It shares the memory but not the version, and only one element moves."""
    twin = nn.Parameter(weight.data)
    twin.grad = torch.zeros_like(twin)
    twin.grad[5, 61] = 1
    torch.optim.SGD([twin], lr=0.5, **how).step()


UNCOUNTED = [
    subtract_through_data,
    write_through_a_vector,
    all_but_the_first_column,
    a_third_of_the_rows,
    step_a_twin,
    lambda weight: step_a_twin(weight, fused=True),
    lambda weight: weight.data.zero_(),
    subtract_through_data,
    lambda weight: weight.data.copy_(torch.eye(64).flip(0)),
    lambda weight: weight.data.mul_(-2),
    lambda weight: weight.data.mul_(2),
]


def follows_uncounted_writes(target):
    compiled, (x, weight) = target.compile(scale, resident_weights=True), operands(target)
    assert copied_in(compiled, x, weight) == weight.nbytes
    for write in UNCOUNTED:
        write(weight)
        copied_in(compiled, x, weight)
        assert copied_in(compiled, x, weight) == 0


def test_writes_that_torch_does_not_count_are_noticed(graphics):
    follows_uncounted_writes(graphics)


def test_the_device_notices_them_where_the_host_does_not_wait(deferring):
    compiled, (x, weight) = deferring.compile(scale, resident_weights=True), operands(deferring)
    copied_in(compiled, x, weight)
    for write in (subtract_through_data, all_but_the_first_column, a_third_of_the_rows):
        write(weight)
        assert copied_in(compiled, x, weight) == 0


def drawn_weight(draw, device):
    """Of any dtype, size and alignment, and perhaps with gaps that hold larger numbers."""
    dtype = draw.choice([torch.int8, torch.bfloat16, torch.float32, torch.float64])
    rows, width, gap = draw.randint(1, 40), draw.randint(4, 40), draw.choice([0, 0, 9])
    memory = torch.full([rows * (width + gap) + 3], 100, dtype=dtype, device=device)
    weight = memory.as_strided((rows, width), (width + gap, 1), draw.randint(0, 3))
    return nn.Parameter(weight.zero_(), requires_grad=False)


def follows_a_lone_element(target):
    """Scaling is the hardest write to a whole tensor to see, as it leaves the zeros."""
    from slang_inductor.runtime.buffers import span
    from slang_inductor.runtime.planned.transport import Transfer
    from slang_inductor.runtime.planned.weights import Weights

    draw, device = random.Random(0), target.runtime
    tensors = [drawn_weight(draw, target.device) for _ in range(300)]
    sizes, weights = {str(at): span(each) for at, each in enumerate(tensors)}, Weights(device)
    for each in tensors:
        # The last 3 bytes may be outside the last word.
        each[divmod(draw.randrange(each.numel() - 3), each.shape[1])] = draw.choice([-3, 3])
    for write in (lambda each: None, lambda each: each.data.mul_(2)):
        for each in tensors:
            write(each)
        places = device.exclusively(weights.bring_up_to_date, sizes, tensors)
    for (name, size), each in zip(sizes.items(), tensors, strict=True):
        copy = torch.empty(size, dtype=torch.uint8, device=target.device)
        device.run((), None, [Transfer(copy, range(size), *places[name])])
        assert torch.equal(copy.view(each.dtype).as_strided(each.shape, each.stride()), each)


def test_scaling_is_noticed_in_any_layout(graphics):
    follows_a_lone_element(graphics)


def test_the_device_notices_scaling_in_any_layout(deferring):
    follows_a_lone_element(deferring)


def test_the_kernels_that_notice_compile_for_cuda():
    try:
        toolchain = CudaToolchain((9, 0), warp_size=32)
    except si.SlangError as error:
        absent("nvrtc", error)
    assert all(
        toolchain.build(each).startswith(b"\x7fELF") for each, _ in fingerprints.shaders(256)
    )


def test_layers_that_share_a_graph_all_stay_while_they_live(graphics):
    compiled, (x, _) = graphics.compile(scale, resident_weights=True), operands(graphics)
    layers = [operands(graphics)[1] for _ in range(4)]
    assert [copied_in(compiled, x, each) for each in layers] == [layers[0].nbytes] * 4
    assert [copied_in(compiled, x, each) for each in layers] == [0] * 4

    def free_bytes():
        gc.collect()
        graphics.runtime.exclusively(graphics.runtime.lasting.recover)
        return graphics.runtime.lasting.reserved - graphics.runtime.lasting.allocated

    before = free_bytes()
    del layers[1:]
    assert free_bytes() >= before + 3 * layers[0].nbytes


def test_a_parameter_that_is_a_subclass_stays_and_a_buffer_does_not(graphics):
    compiled, (x, plain) = graphics.compile(scale, resident_weights=True), operands(graphics)
    weight = nn.Parameter(Doubled(plain.detach()), requires_grad=False)

    def copied(weight):
        return copied_in(compiled, x, weight, x * (weight.half_of * 2))

    assert [copied(weight), copied(weight)] == [plain.nbytes, 0]
    changed = weight.half_of * 2
    changed[5, 61] += 2
    weight.copy_(changed)
    assert [copied(weight), copied(weight)] == [plain.nbytes, 0]
    buffer = Doubled(weight.half_of.clone())
    assert [copied(buffer), copied(buffer)] == [plain.nbytes] * 2


def test_a_write_through_numpy_is_noticed():
    graphics = present("vulkan")
    compiled, (x, weight) = graphics.compile(scale, resident_weights=True), operands(graphics)
    array = weight.detach().numpy()
    copied_in(compiled, x, weight)
    array += 1
    assert copied_in(compiled, x, weight) == weight.nbytes
