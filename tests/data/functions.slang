#define REAL __BuiltinFloatingPointType

[Differentiable] T swish<T : REAL>(T x) { return x / (T(1) + exp(-x)); }
[Differentiable] T huber<T : REAL>(T x, T y)
{
    let d = abs(x - y);
    return d < T(1) ? T(0.5) * d * d : d - T(0.5);
}
[Differentiable] vector<T, 2> turn<T : REAL>(matrix<T, 2, 3> m, vector<T, 3> v) { return mul(m, v); }
[Differentiable] T polar<T : REAL>(vector<T, 2> p, out T angle, out int quadrant, inout T weight)
{
    angle = atan2(p.y, p.x);
    quadrant = int(p.x < T(0)) + 2 * int(p.y < T(0));
    weight = weight * p.x;
    return length(p);
}
[Differentiable] T polynomial<T : REAL>(T c[4], T x) { return c[0] + x * (c[1] + x * (c[2] + x * c[3])); }
[Differentiable] vector<T, 2> bezier<T : REAL>(vector<T, 2> p[4], T t)
{
    let s = T(1) - t;
    return s * s * s * p[0] + T(3) * s * t * (s * p[1] + t * p[2]) + t * t * t * p[3];
}
[Differentiable] T network<T : REAL>(DiffTensorView<T> first, DiffTensorView<T> second, vector<T, 2> x)
{
    var sum = T(0);
    [MaxIters(16)] for (uint i = 0; i < first.size(0); i++)
        sum = sum + second[i] * tanh(first[i, 0] * x.x + first[i, 1] * x.y + first[i, 2]);
    return sum;
}

enum Falloff { None, Square }
struct Light : IDifferentiable { float3 colour; float distance; no_diff float gain; Falloff falloff; }
struct Lit : IDifferentiable { float3 colour; bool bright; }
[Differentiable] Lit shine(Light lights[2], no_diff float albedo, uint bounces, bool on, float scale = 2)
{
    Lit lit = { float3(0), false };
    [ForceUnroll] for (int i = 0; i < 2; i++)
    {
        let fade = lights[i].falloff == Falloff.Square ? lights[i].distance * lights[i].distance : 1;
        lit.colour += lights[i].colour * lights[i].gain * albedo * scale * bounces / fade;
    }
    lit.bright = on && lit.colour.x > 0;
    return lit;
}

[BackwardDerivative(passBack)] [ForwardDerivative(passOn)] float quantise(float x) { return floor(x); }
void passBack(inout DifferentialPair<float> x, float d) { x = diffPair(x.p, 2 * d); }
DifferentialPair<float> passOn(DifferentialPair<float> x) { return diffPair(floor(x.p), 3 * x.d); }
float late(float x) { return x; }
[BackwardDerivativeOf(late)] void lateBack(inout DifferentialPair<float> x, float d) { x = diffPair(x.p, 5 * d); }
float plain(float x) { return 2 * x; }
[Differentiable] float slope(float x) { return fwd_diff(swish<float>)(diffPair(x, 1.0)).d; }

[Differentiable] float4 functions(float x, float y) { return float4(pow(x, y), sin(x), log(y), exp(x)); }
[Differentiable] float size(float2 v) { return v.x * v.y; }
[Differentiable] float size(float3 v) { return v.x * v.y * v.z; }
half halve(half x) { return x / 2; }
float lookUp(TensorView<float> table, int at) { return table[at]; }
float scribble(TensorView<float> table, int at) { table[at] = 1; return 0; }
float firstLane(float x) { return WaveReadLaneFirst(x) + WaveGetLaneCount(); }
namespace colour { float luma(float3 c) { return dot(c, float3(0.25, 0.5, 0.25)); } }
