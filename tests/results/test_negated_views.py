"""`z.conj().imag` holds the opposite of its memory. The runtime's own copies keep to that."""

import torch
from support import assert_same, counting
from torch import nn

SOURCE = """
[Differentiable] float twice(float x) { return 2 * x; }

[AutoPyBindCUDA] [CUDAKernel]
void accumulate(TensorView<float> source, TensorView<float> total)
{
    let at = cudaThreadIdx().x;
    total[at] = total[at] + source[at];
}
"""


def numbers(target):
    parts = torch.arange(1.0, 9.0, device=target.device).view(4, 2)
    return torch.view_as_complex(parts)


def test_a_users_function_reads_it(target):
    twice, negated = target.load(SOURCE).twice, numbers(target).conj().imag
    with target.launching():
        assert twice(negated).tolist() == [-4, -8, -12, -16]


def test_a_users_kernel_reads_and_writes_it(target):
    accumulate, z = target.load(SOURCE).accumulate, numbers(target)
    with target.launching():
        launch = accumulate(source=(z * 10).conj().imag, total=z.conj().imag)
        launch.launchRaw(blockSize=(4, 1, 1), gridSize=(1, 1, 1))
    assert z.tolist() == [1 + 22j, 3 + 44j, 5 + 66j, 7 + 88j]


def test_a_copy_back_with_gaps_moves_bytes_as_a_dense_one_does(graphics):
    from slang_inductor.runtime.planned.transport import Transfer

    device, source = graphics.runtime, numbers(graphics)
    z, room = torch.zeros_like(source), device.exclusively(device.heaps.allocate, source.nbytes)
    upload = Transfer(source, range(source.nbytes), room, 0)
    device.run([upload], None, [Transfer(z.conj().imag, range(28), room, 4, strided=True)])
    assert z.tolist() == [2j, 4j, 6j, 8j]


def test_a_resident_weight_has_it(graphics):
    def scale(x, weight):
        return x * weight

    compiled, x = (
        graphics.compile(scale, resident_weights=True),
        torch.ones(4, device=graphics.device),
    )
    z = numbers(graphics)
    for view in (z.imag, z.conj().imag, z.imag):
        with torch.no_grad(), counting() as counted:
            assert_same(compiled(x, nn.Parameter(view)), x * view)
        assert counted["launches"]
