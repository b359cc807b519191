// Code in SlangPy's style. The tests of `test_slangpy.py` call all of it.
import slangpy;

struct Body { float3 place; float4 turn; float2x2 shear; }

struct Layer
{
    DiffTensor<float, 2> weights;
    IDiffTensor<float, 1> biases;
}

// Three ways to give an index, and elements that are vectors and structs.
void shuffle(int2 at, ITensor<float3, 2> colours, Tensor<Body, 1> bodies[2], RWTensor<half3, 2> spare,
             WTensor<float4, 2> image, RWTensor<Body, 1> moved, AtomicTensor<int, 1> counts)
{
    int listed[2] = { at.y, at.x };
    image[listed] = float4(colours[at] + float3(spare.load(at.y, at.x)), colours.getv(at + 1).z);
    counts.add(at.x % 2, 1);
    if (at.y > 0) return;
    var body = bodies[1][at.x];
    body.turn.w = bodies[0][at.x].shear[0][1];
    moved[at.x] = body;
}

[Differentiable] float2 layer(Layer own, PrimalTensor<float, 1> gains, float x[3])
{
    float sums[2];
    [ForceUnroll] for (int i = 0; i < 2; i++)
    {
        sums[i] = own.biases[i];
        [ForceUnroll] for (int j = 0; j < 3; j++) sums[i] += own.weights[i, j] * x[j];
    }
    return smoothstep(float2(-4), float2(4), float2(sums[0], sums[1]) * gains[0]);
}

[Differentiable] void scatter(int i, DiffTensor<float2, 1> x, WDiffTensor<float, 1> y, RWDiffTensor<float, 1> z)
{
    y[2 * i] = x[i].x * x[i].y;
    z[i] = z[i] * z[i] * x[0].x;
}

[Differentiable] float polar(float2 p, out float angle, inout float weight)
{
    angle = atan2(p.y, p.x);
    weight *= p.x;
    return length(p);
}

void descend(inout float weight, inout float gradient, float rate)
{
    weight -= rate * gradient;
    gradient = 0;
}

[Differentiable] float square(DiffTensor<float, 1> x, int i) { return x[i] * x[i]; }
void train(int i, DiffTensor<float, 1> x) { bwd_diff(square)(x, i, 1); }

[CUDAKernel] void number(TensorView<int> ids)
{
    ids[cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x] = 1;
}

int4 places(int2 vector, int list[2], uint3 thread) { return int4(vector.x, list[0], list[1], thread.x); }

vector<T, N> twice<T : __BuiltinArithmeticType, let N : int>(vector<T, N> x) { return x + x; }
uint8_t next(uint8_t x) { return x + uint8_t(1); }
int bits(float x) { return 32; }
int bits(half x) { return 16; }
float shifted(float x, float2 by = float2(1, 2), bool negated = true) { return negated ? by.y - x : by.x; }

interface IShape { [Differentiable] float area(float scale); }

struct Square : IShape, IDifferentiable
{
    float side;
    __init(float a, float b) { side = a + b; }
    [Differentiable] float area(float scale) { return side * side * scale; }
    [mutating] void grow(float by) { side += by; }
    static float corners(float count) { return 4 * count; }
}

[Differentiable] float measure(IShape shape, float scale) { return shape.area(scale); }

extern static const int STEPS;
uniform float gain;
StructuredBuffer<float2> table;

#if FLOOR
void gather(int i, StructuredBuffer<float> source, RWStructuredBuffer<float> sums, ByteAddressBuffer bytes)
#else
void gather(int i, float* source, RWStructuredBuffer<float> sums, ByteAddressBuffer bytes)
#endif
{
    sums[i] = STEPS * gain * table[i].y + source[i] + bytes.Load<half>(2 * i);
}

[Differentiable] float3 sample(Texture2D<float3> image, SamplerState sampler, float2 uv)
{
    return image.SampleLevel(sampler, uv, 0);
}

void texels(uint3 at, Texture3D<float> volume, Texture1D<int2> line, SamplerState sampler, RWTexture3D<float2> result)
{
    uint3 size;
    volume.GetDimensions(size.x, size.y, size.z);
    let shifted = volume.Sample(sampler, (at + float3(1, 0.5, 0.5)) / size);
    result[at] = float2(shifted, volume.Load(int4(at, 0)) * line[at.x].y);
}

float2 cooperate(float3 x, StructuredBuffer<half> weights, StructuredBuffer<float> biases, RWStructuredBuffer<float> outer)
{
    typealias Kind = CoopVecComponentType;
    let input = CoopVec<float, 3>(x.x, x.y, x.z);
    let sums = coopVecMatMulAdd<float, 2>(
        input, Kind.Float32, weights, 0, Kind.Float16, biases, 0, Kind.Float32, CoopVecMatrixLayout.RowMajor, false, 8);
    let active = max(sums, CoopVec<float, 2>(0.0)) * 2.0;
    coopVecOuterProductAccumulate(active, input, outer, 0, 0, CoopVecMatrixLayout.TrainingOptimal, Kind.Float32);
    return float2(active[0], active[1]);
}

groupshared float tile[32];
groupshared uint arrived;
groupshared Atomic<int> least;

float mirror(uint i, float x)
{
    tile[i % 32] = x;
    if (i % 32 == 5)
    {
        arrived = 0;
        least = 1000;
    }
    GroupMemoryBarrierWithGroupSync();
    InterlockedAdd(arrived, 1);
    least.min(int(i));
    GroupMemoryBarrierWithGroupSync();
    return tile[arrived - 1 - (i - least.load())];
}

[Differentiable] float polynomial(float c[3], float x) { return c[0] + x * (c[1] + x * c[2]); }
