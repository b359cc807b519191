// What `export_function` copies into a file, as far as the model needs it. It is no module. Values
// and slopes are PyTorch's, at kinks too. Nothing branches, which keeps the derivatives short.

// A matrix of M rows times a vector. Its derivatives are given, so that its loops can stay loops.
[ForwardDerivative(multiplyForward)] [BackwardDerivative(multiplyBackward)]
float[M] multiply<let N : int, let M : int>(float[N] x, no_diff Weights<M * N> weight)
{
    float[M] y = {};
    for (int i = 0; i < M; i++)
    {
        float sum = 0.0;
        for (int k = 0; k < N; k++)
            sum += weight[N * i + k] * x[k];
        y[i] = sum;
    }
    return y;
}

DifferentialPair<float[M]> multiplyForward<let N : int, let M : int>(
    DifferentialPair<float[N]> x, no_diff Weights<M * N> weight)
{
    return diffPair(multiply<N, M>(x.p, weight), multiply<N, M>(x.d, weight));
}

void multiplyBackward<let N : int, let M : int>(
    inout DifferentialPair<float[N]> x, no_diff Weights<M * N> weight, float[M] dy)
{
    float[N] dx = {};
    for (int k = 0; k < N; k++)
    {
        float sum = 0.0;
        for (int i = 0; i < M; i++)
            sum += weight[N * i + k] * dy[i];
        dx[k] = sum;
    }
    x = diffPair(x.p, dx);
}

// A linear layer from N values to M.
[Differentiable]
float[M] dense<let N : int, let M : int>(
    float[N] x, no_diff Weights<M * N> weight, no_diff Weights<M> bias)
{
    var y = multiply<N, M>(x, weight);
    [ForceUnroll] for (int i = 0; i < M; i++)
        y[i] += bias[i];
    return y;
}

// Some entries of a table.
float[N] gather<let N : int, let SIZE : int>(Weights<SIZE> table, int[N] at)
{
    float[N] entries = {};
    for (int i = 0; i < N; i++)
        entries[i] = table[at[i]];
    return entries;
}

// x[at]. Slang's own derivative of that goes wrong where two subscripts turn out to be equal.
[Differentiable]
float pick<let N : int>(float[N] x, int at)
{
    float y = 0.0;
    [ForceUnroll] for (int i = 0; i < N; i++)
        y = select(i == at, x[i], y);
    return y;
}

// An index as Python reads it, and never outside the table.
int validIndex(int i, int count) { return clamp(i < 0 ? i + count : i, 0, count - 1); }

// A coordinate in texels. -1 and 1 are the outer edges of the first texel and the last.
[Differentiable] float fromEdges(float x, int size) { return ((x + 1.0) * size - 1.0) * 0.5; }

// A coordinate in texels. -1 and 1 are the centres of the first texel and the last.
[Differentiable] float fromCorners(float x, int size) { return (x + 1.0) * 0.5 * (size - 1); }

[Differentiable] float clampToEdge(float x, int size) { return hardtanh(x, 0.0, size - 1.0); }

// The mirrors stand `margin` beyond the centres of the outer texels.
[Differentiable]
float reflect(float x, int size, no_diff float margin)
{
    let span = max(size - 1.0 + 2.0 * margin, 1.0);
    return clampToEdge(span - absolute(modulo(x + margin, 2.0 * span) - span) - margin, size);
}

// For each channel, the square of four texels that starts at a cell. Those outside are zero.
float4[C] squareAt<let C : int, let D : int, let H : int, let W : int>(
    Weights<C * D * H * W> grid, int3 cell)
{
    float4[C] found = {};
    for (int i = 0; i < 4 * C; i++)
    {
        let at = cell + int3(i % 2, i / 2 % 2, 0);
        let near = clamp(at, 0, int3(W, H, D) - 1);
        let texel = grid[((i / 4 * D + near.z) * H + near.y) * W + near.x];
        found[i / 4][i % 4] = all(at == near) ? texel : 0.0;
    }
    return found;
}

// What each texel of a square contributes to a place within it.
[Differentiable]
float4 cornerShares(float2 t)
{
    let s = 1.0 - t;
    return float4(s.x * s.y, t.x * s.y, s.x * t.y, t.x * t.y);
}

// A grid of C channels, H rows and W columns, at a place that is counted in texels.
[Differentiable]
float[C] bilinear<let C : int, let H : int, let W : int>(no_diff Weights<C * H * W> grid, float2 at)
{
    let cell = no_diff floor(at);
    let texels = no_diff squareAt<C, 1, H, W>(grid, int3(int2(cell), 0));
    let share = cornerShares(at - cell);
    float[C] y;
    [ForceUnroll] for (int i = 0; i < C; i++)
        y[i] = dot(texels[i], share);
    return y;
}

// A grid of C channels, D layers, H rows and W columns, at a place that is counted in texels.
[Differentiable]
float[C] trilinear<let C : int, let D : int, let H : int, let W : int>(
    no_diff Weights<C * D * H * W> grid, float3 at)
{
    let cell = no_diff floor(at);
    let front = no_diff squareAt<C, D, H, W>(grid, int3(cell));
    let back = no_diff squareAt<C, D, H, W>(grid, int3(cell) + int3(0, 0, 1));
    let share = cornerShares(at.xy - cell.xy);
    float[C] y;
    [ForceUnroll] for (int i = 0; i < C; i++)
        y[i] = dot(lerp(front[i], back[i], at.z - cell.z), share);
    return y;
}

// What autograd makes of a write under `no_grad`.
[Differentiable] float withSlopeOf(float old, no_diff float x) { return x + (old - detach(old)); }

[Differentiable] float square(float x) { return x * x; }

[Differentiable] float signum(float x) { return float(no_diff sign(x)); }

[Differentiable] float absolute(float x) { return x * signum(x); }

[Differentiable] float atLeast(float x, float low) { return select(x < low, low, x); }

[Differentiable] float atMost(float x, float high) { return select(x > high, high, x); }

[Differentiable] float above(float x, float low) { return select(x <= low, low, x); }

[Differentiable] float below(float x, float high) { return select(x >= high, high, x); }

[Differentiable]
float between(float x, float low, float high) { return atMost(atLeast(x, low), high); }

// A tie shares the slope.
[Differentiable]
float greater(float a, float b) { return select(a == b, lerp(a, b, 0.5), atLeast(a, b)); }

// A tie shares the slope.
[Differentiable]
float lesser(float a, float b) { return select(a == b, lerp(a, b, 0.5), atMost(a, b)); }

// With the divisor's sign, as in Python.
[Differentiable] float modulo(float a, float b) { return a - b * no_diff floor(a / b); }

[Differentiable]
float wholePower<let N : int>(float x)
{
    float y = 1.0;
    [ForceUnroll] for (int i = 0; i < N; i++)
        y *= x;
    return y;
}

// A GPU's own takes only a positive base.
[Differentiable]
float power(float x, float y)
{
    let size = exp2(y * log2(select(x == 0.0, 1.0, absolute(x))));
    let atZero = select(y > 0.0, 0.0, select(y < 0.0, 3.4028235e38, 1.0));
    return select(x == 0.0, atZero, select(x < 0.0, cos(3.14159265 * modulo(y, 2.0)) * size, size));
}

[Differentiable]
float expm1(float x)
{
    let series = x * (1.0 + x / 2.0 * (1.0 + x / 3.0 * (1.0 + x / 4.0 * (1.0 + x / 5.0))));
    return select(abs(x) < 0.1, series, exp(x) - 1.0);
}

[Differentiable]
float log1p(float x)
{
    let t = x / (2.0 + x);
    return select(abs(x) < 0.2, 2.0 * t * (1.0 + t * t * (1.0 / 3.0 + t * t / 5.0)), log(1.0 + x));
}

// Within 3e-7. The polynomial is a fit of log(erfc(a)) / a.
[Differentiable]
float erf(float x)
{
    let side = select(x < 0.0, -1.0, 1.0);
    let a = atMost(side * x, 4.0);
    let high = -5.3707295e-4 + a * (-1.03232e-3 + a * (3.0877852e-4 - a * 3.1437514e-5));
    let fit = -1.1283803 + a * (-0.6365977 + a * (-0.10291967 + a * (0.019584086 + a * high)));
    return side * (1.0 - exp(a * fit));
}

// Some drivers' own overflows.
[Differentiable] float safeTanh(float x) { return tanh(between(x, -10.0, 10.0)); }

[Differentiable] float relu(float x) { return select(x <= 0.0, 0.0, x); }

[Differentiable] float leakyRelu(float x, float slope) { return select(x > 0.0, x, slope * x); }

[Differentiable]
float hardtanh(float x, float low, float high)
{
    return select(x <= low, low, select(x >= high, high, x));
}

[Differentiable] float hardsigmoid(float x) { return hardtanh(x / 6.0 + 0.5, 0.0, 1.0); }

[Differentiable] float hardswish(float x) { return x * hardsigmoid(x); }

// The limit keeps its slope finite.
[Differentiable] float sigmoid(float x) { return 1.0 / (1.0 + exp(-atLeast(x, -40.0))); }

[Differentiable] float silu(float x) { return x * sigmoid(x); }

[Differentiable] float gelu(float x) { return 0.5 * x * (1.0 + erf(0.70710678 * x)); }

[Differentiable]
float geluTanh(float x) { return x * sigmoid(1.5957691 * (x + 0.044715 * x * x * x)); }

[Differentiable]
float elu(float x, float alpha, float rate)
{
    return select(x > 0.0, x, alpha * expm1(rate * atMost(x, 0.0)));
}

[Differentiable]
float softplus(float x, float beta = 1.0, float threshold = 20.0)
{
    return select(beta * x > threshold, x, log1p(exp(atMost(beta * x, threshold))) / beta);
}

[Differentiable] float logSigmoid(float x) { return -softplus(-x); }

[Differentiable] float mish(float x) { return x * safeTanh(softplus(x)); }

// Signed overflow is undefined on some targets.
int wrappingProduct(int a, int b) { return int(uint(a) * uint(b)); }
int64_t wrappingProduct(int64_t a, int64_t b) { return int64_t(uint64_t(a) * uint64_t(b)); }

T floorDivide<T : __BuiltinIntegerType>(T a, T b)
{
    let quotient = a / b;
    return quotient * b != a && (a < T(0)) != (b < T(0)) ? quotient - T(1) : quotient;
}

// With the divisor's sign, as in Python.
T wholeModulo<T : __BuiltinIntegerType>(T a, T b) { return a - b * floorDivide(a, b); }
