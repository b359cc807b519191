#define KERNEL [AutoPyBindCUDA] [CUDAKernel]
uint3 here() { return cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx(); }

KERNEL [Differentiable] void cube(DiffTensorView input, DiffTensorView output)
{
    let i = here().x;
    if (i > input.size(0)) return;  // One too far, as many kernels go.
    output[i] = input[i] * input[i] * input[i];
}
KERNEL [Differentiable] void accumulate(DiffTensorView weight, DiffTensorView total)
{
    total[here().x] += weight[0] * weight[1];
}
KERNEL [Differentiable] void once(DiffTensorView<double> input, float gain, DiffTensorView<double> output)
{
    output.storeOnce(here().xy, gain * sin(input.loadOnce(here().xy)));
}

struct Camera { float2x3 matrix; int3 shift; uint64_t big; bool flip; }
[PyExport("Scene")] struct Scene { Camera cameras[2]; TensorView<float3> points; }
KERNEL void project(Scene scene, TensorView<float2> image)
{
    let camera = scene.cameras[here().y];
    let point = mul(camera.matrix, scene.points[here().x] + camera.shift) + (camera.big >> 62);
    image[here().yx] = camera.flip ? point.yx : point;
    image[here().yx].x += 100;
}

KERNEL void describe(TensorView<int64_t> five, TensorView<bool> mask, TensorView<uint8_t> facts)
{
    let p = here();
    five.store(p.x, p.y, p.z, 1, 2, five.load(p.x, p.y, p.z, 0, 0) + five[uint4(p, 1)]);
    mask[p] = !mask[p.x, p.y, p.z];
    facts[0] = uint8_t(five.dims());
    facts[1] = uint8_t(five.size(4));
    facts[2] = uint8_t(five.stride(3));
#if FLOOR
    facts[3] = uint8_t(five[0, 0, 0, 0, 1]);
    facts[999999] = 1;
#else
    *facts.data_ptr_at(3) = uint8_t(five.data_ptr()[1]);
    *facts.data_ptr_at(999999) = 1;
#endif
}

KERNEL void tally(TensorView<int> counts, TensorView<float> sums, TensorView<half> halves, TensorView<uint64_t> wide)
{
    let i = int(here().x);
    int old; float was; half held; uint64_t had;
    counts.InterlockedAdd(0, i, old);
    counts.InterlockedMin(1, -i, old);
    counts.InterlockedMax(2, i, old);
    counts.InterlockedOr(3, 1 << i % 8, old);
    counts.InterlockedAnd(4, ~(1 << i % 2), old);
    counts.InterlockedXor(5, i, old);
    counts.InterlockedCompareExchange(6, 7, 9);
    sums.InterlockedAdd(uint2(0, i % 2), 0.5, was);
    sums.InterlockedExchange(uint2(1, 0), 3.0, was);
    halves.InterlockedAdd(i % 3, 1.0h, held);
#if FLOOR
    wide[0] = 990ull << 33;
#else
    wide.InterlockedAdd(0, 1ull << 33, had);
#endif
}

extension TensorView<float> { void bump(uint i) { this[i] = this[i] + 1; } }
struct Pair { TensorView<float> first; TensorView<float> second; }
void deep(Pair pair, uint i, uint axis) { pair.second.bump(i % pair.first.size(axis)); }
KERNEL void route(Pair pair, TensorView<float> a, TensorView<float> b, TensorView<float> raw, TensorView<float> list[2], int which)
{
    deep(pair, 0, which);
    var chosen = a;
    if (pair.first[0] > 100) chosen = b;
    chosen[0] = list[which][0];
#if FLOOR
    raw[1] = 5;
#else
    raw.data_ptr()[1] = 5;
#endif
}

struct Doubled : IDiffTensorWrapper
{
    TensorView<float> diff;
#define PASS(load, store) \
    T load##_forward<T : __BuiltinFloatingPointType>(uint i) { return T(0); } \
    T load##_forward<T : __BuiltinFloatingPointType, let N : int>(vector<uint, N> i) { return T(0); } \
    void load##_backward<T : __BuiltinFloatingPointType>(uint i, T d) { diff[i] = 2 * d.toFloat(); } \
    void load##_backward<T : __BuiltinFloatingPointType, let N : int>(vector<uint, N> i, T d) {} \
    void store##_forward<T : __BuiltinFloatingPointType>(uint i, T d) {} \
    void store##_forward<T : __BuiltinFloatingPointType, let N : int>(vector<uint, N> i, T d) {} \
    T store##_backward<T : __BuiltinFloatingPointType>(uint i) { return T(0); } \
    T store##_backward<T : __BuiltinFloatingPointType, let N : int>(vector<uint, N> i) { return T(0); }
    PASS(load, store)
    PASS(loadOnce, storeOnce)
}
[BackwardDerivative(fetchBack)] float fetch(DiffTensorView view, uint i) { return view.primal[i]; }
void fetchBack(DiffTensorView view, uint i, float d) { float old; view.diff.diff.InterlockedAdd(i, 7 * d, old); }
KERNEL [Differentiable] void wrapped(DiffTensorView<float, Doubled> a, DiffTensorView b, DiffTensorView output)
{
    output[here().x] = a[here().x] + fetch(b, here().x);
}

groupshared float tile[48];
KERNEL void reverse(TensorView<float> data)
{
    tile[here().x] = data[here().x];
    GroupMemoryBarrierWithGroupSync();
    data[here().x] = tile[cudaBlockDim().x - 1 - here().x];
}
KERNEL void waves(TensorView<float> input, TensorView<float> total)
{
    float old, sum = WaveActiveSum(input[here().x]);
    if (WaveIsFirstLane()) total.InterlockedAdd(0, sum, old);
}
