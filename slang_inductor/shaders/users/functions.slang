// Slang's transcendental functions with C's special cases, on `math`, and their derivatives.
//
// Vulkan's own are undefined for pow(-1, 2) and pow(0, 0), loose for large angles, and absent for
// doubles. The twins that start with `si_fast_` are for modules that are loaded with `fast_math`.
implementing users;

#define REAL __BuiltinFloatingPointType
#define DIFFERENTIAL(value) __slang_noop_cast<T.Differential>(value)
#define PLAIN(differential) __slang_noop_cast<T>(differential)

#define EACH(Type, COUNT, call) \
    { \
        Type result; \
        [ForceUnroll] for (int i = 0; i < COUNT; i++) result[i] = call; \
        return result; \
    }
#define VECTOR vector<T, N>
#define MATRIX matrix<T, M, N>

// An analysis of accesses needs only a result that the optimiser cannot know.
#ifdef ANALYSIS
#define EVALUATED(call, standIn) WaveReadLaneFirst(standIn)
#else
#define EVALUATED(call, standIn) __realCast<T>(call)
#endif

// `slope` is in terms of x, and of the result y.
#define UNARY_AS(name, ofFloat, ofDouble, slope) \
    [__readNone] [PreferRecompute] \
    [ForwardDerivative(name##_forward)] [BackwardDerivative(name##_backward)] \
    public T name<T : REAL>(T x) \
    { \
        if (T is double) return EVALUATED(ofDouble(__realCast<double>(x)), x); \
        return EVALUATED(ofFloat(__realCast<float>(x)), x); \
    } \
    [__readNone] [PreferRecompute] [Differentiable] \
    public DifferentialPair<T> name##_forward<T : REAL>(DifferentialPair<T> pair) \
    { \
        let x = pair.p; \
        let y = name(x); \
        return diffPair(y, DIFFERENTIAL((slope) * PLAIN(pair.d))); \
    } \
    [__readNone] [PreferRecompute] [Differentiable] \
    public void name##_backward<T : REAL>(inout DifferentialPair<T> pair, T.Differential gradient) \
    { \
        let x = pair.p; \
        let y = name(x); \
        pair = diffPair(x, DIFFERENTIAL((slope) * PLAIN(gradient))); \
    } \
    [__readNone] [PreferRecompute] [Differentiable] \
    public VECTOR name<T : REAL, let N : int>(VECTOR x) EACH(VECTOR, N, name(x[i])) \
    [__readNone] [PreferRecompute] [Differentiable] \
    public MATRIX name<T : REAL, let M : int, let N : int>(MATRIX x) EACH(MATRIX, M, name(x[i]))

#define UNARY(name, slope) UNARY_AS(si_##name, math.name, math.name, slope)

UNARY(exp, y)
UNARY(exp2, y * T(0.6931471805599453l))
UNARY(log, T(1) / x)
UNARY(log2, T(1.4426950408889634l) / x)
UNARY(log10, T(0.4342944819032518l) / x)
UNARY(sin, si_cos(x))
UNARY(cos, -si_sin(x))
UNARY(tan, T(1) + y * y)
UNARY(asin, rsqrt(T(1) - x * x))
UNARY(acos, -rsqrt(T(1) - x * x))
UNARY(atan, T(1) / (T(1) + x * x))
UNARY(sinh, si_cosh(x))
UNARY(cosh, si_sinh(x))
UNARY(tanh, T(1) - y * y)

float hardwareSin(float x)
{
    __target_switch
    {
    case cuda: __intrinsic_asm "__sinf($0)";
    default: return sin(x);
    }
}

float hardwareCos(float x)
{
    __target_switch
    {
    case cuda: __intrinsic_asm "__cosf($0)";
    default: return cos(x);
    }
}

UNARY_AS(si_fast_exp, quick.exp, math.exp, y)
UNARY_AS(si_fast_exp2, quick.exp2, math.exp2, y * T(0.6931471805599453l))
UNARY_AS(si_fast_log, quick.log, math.log, T(1) / x)
UNARY_AS(si_fast_tanh, quick.tanh, math.tanh, T(1) - y * y)
UNARY_AS(si_fast_sin, hardwareSin, math.sin, si_fast_cos(x))
UNARY_AS(si_fast_cos, hardwareCos, math.cos, -si_fast_sin(x))

// A tangent of zero adds nothing, even where its slope is not finite.
#define BINARY(name, function, slopeOfA, slopeOfB) \
    [__readNone] [PreferRecompute] \
    [ForwardDerivative(name##_forward)] [BackwardDerivative(name##_backward)] \
    public T name<T : REAL>(T a, T b) \
    { \
        if (T is double) \
            return EVALUATED(function(__realCast<double>(a), __realCast<double>(b)), a + b); \
        return EVALUATED(function(__realCast<float>(a), __realCast<float>(b)), a + b); \
    } \
    [__readNone] [PreferRecompute] [Differentiable] \
    public DifferentialPair<T> name##_forward<T : REAL>( \
        DifferentialPair<T> first, DifferentialPair<T> second) \
    { \
        let a = first.p; \
        let b = second.p; \
        let y = name(a, b); \
        var tangent = T(0); \
        if (PLAIN(first.d) != T(0)) tangent = (slopeOfA) * PLAIN(first.d); \
        if (PLAIN(second.d) != T(0)) tangent = tangent + (slopeOfB) * PLAIN(second.d); \
        return diffPair(y, DIFFERENTIAL(tangent)); \
    } \
    [__readNone] [PreferRecompute] [Differentiable] \
    public void name##_backward<T : REAL>( \
        inout DifferentialPair<T> first, inout DifferentialPair<T> second, \
        T.Differential gradient) \
    { \
        let a = first.p; \
        let b = second.p; \
        let y = name(a, b); \
        first = diffPair(a, DIFFERENTIAL((slopeOfA) * PLAIN(gradient))); \
        second = diffPair(b, DIFFERENTIAL((slopeOfB) * PLAIN(gradient))); \
    } \
    [__readNone] [PreferRecompute] [Differentiable] \
    public VECTOR name<T : REAL, let N : int>(VECTOR a, VECTOR b) \
        EACH(VECTOR, N, name(a[i], b[i])) \
    [__readNone] [PreferRecompute] [Differentiable] \
    public MATRIX name<T : REAL, let M : int, let N : int>(MATRIX a, MATRIX b) \
        EACH(MATRIX, M, name(a[i], b[i]))

BINARY(si_pow, math.pow,
       b == T(0) ? T(0) : b * si_pow(a, b - T(1)),
       a == T(0) ? T(0) : y * si_log(a))
BINARY(si_atan2, math.atan2, b / (a * a + b * b), -a / (a * a + b * b))
