"""Runs an exported function as its users would: in SlangPy, with none of this package."""

import functools

import numpy
import torch
from support import assert_same, present

import slang_inductor as si

_KERNEL = """
RWStructuredBuffer<float> data;
[shader("compute")] [numthreads(1, 1, 1)] void main(uint row : SV_DispatchThreadID)
{
    float[N] x = {}, dx = {};
    float[M] dy = {};
    let at = row * (2 * N + 2 * M);
    for (int i = 0; i < N; i++) { x[i] = data[at + i]; dx[i] = data[at + N + i]; }
    for (int i = 0; i < M; i++) dy[i] = data[at + 2 * N + i];
    var backward = diffPair(x);
    bwd_diff(evaluate)(backward, dy);
    let y = evaluate(x);
    let tangent = fwd_diff(evaluate)(diffPair(x, dx)).d;
    for (int i = 0; i < N; i++) data[at + N + i] = backward.d[i];
    for (int i = 0; i < M; i++) data[at + 2 * N + i] = y[i];
    for (int i = 0; i < M; i++) data[at + 2 * N + M + i] = tangent[i];
}
"""


@functools.cache
def slangpys_device():
    import slangpy

    present("vulkan")
    return slangpy.create_device(slangpy.DeviceType.vulkan)


def with_derivatives(path, x, dx, dy):
    """For each row: the gradient, the value and the tangent."""
    import slangpy

    device, sizes = slangpys_device(), (x.size(1), dy.size(1))
    source = path.read_text() + "static const int N = {}, M = {};".format(*sizes) + _KERNEL
    module = device.load_module_from_source(f"exported{abs(hash(source))}", source)
    kernel = device.create_compute_kernel(
        device.link_program([module], [module.entry_point("main")])
    )
    usage = slangpy.BufferUsage.unordered_access | slangpy.BufferUsage.shader_resource
    arrays = {"data": torch.cat([x, dx, dy, dy], 1).numpy()}
    if path.with_suffix(".bin").exists() and path.with_suffix(".bin").stat().st_size:
        arrays["evaluate_weights"] = numpy.fromfile(path.with_suffix(".bin"), numpy.float32)
    buffers = {name: device.create_buffer(data=each, usage=usage) for name, each in arrays.items()}
    kernel.dispatch([len(x), 1, 1], vars=buffers)
    data = torch.tensor(buffers["data"].to_numpy().view(numpy.float32)).view(len(x), -1)
    return data.split([sizes[0], sizes[0], sizes[1], sizes[1]], 1)[1:]


def check(model, x, path, weights="buffer"):
    """Exports the model, and compares its value and both derivatives with autograd's."""
    si.export_function(model, x, path, weights=weights)
    y = model(given := x.clone().requires_grad_())
    dx, dy = torch.randn_like(x), torch.randn_like(y)
    columns = (torch.autograd.grad(each.sum(), given, retain_graph=True)[0] for each in y.T)
    jacobian = torch.stack([*columns], 1)
    expected = (dy[..., None] * jacobian).sum(1), y.detach(), (jacobian * dx[:, None]).sum(2)
    assert_same(with_derivatives(path, x, dx, dy), expected)
    return path.read_text()
