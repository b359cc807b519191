// Logarithms, and the functions built on them.

// Finds n and f such that x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). Returns f.
internal T reduceByTwo(T x, out T n) {
    int exponent;
    let significand = decompose(x, exponent);
    let high = significand > T(1.4142135);
    n = T(high ? exponent + 1 : exponent);
    return fma(significand, high ? T(0.5) : T(1), T(-1));
}

// With s = f / (2 + f) and z = s^2, log(1 + f) = 2 atanh(s) = s (2 + z (2/3 + atanhTail(z))).
internal T atanhTail(T z) {
    // 2/5 + 2z/7 + 2z^2/9 + ... on [0, 0.0295]
    const float c32[] = { 0.40000153, 0.28547075, 0.23420255 };
    const double c64[] = {
        0.4000000000000229l, 0.28571428570082774l, 0.2222222252306377l, 0.18181784080903673l,
        0.15386770999547017l, 0.1325648903383481l, 0.13199469741930325l,
    };
    return z * polynomial(z, PER_WIDTH(c32, c64));
}

internal T log1pReduced(T f) {
    let s = divide(f, T(2) + f);
    let z = s * s;
    // 2s = f - sf, which makes the leading term exact.
    return fma(s, fma(z, T(2.0l / 3.0l) + atanhTail(z), -f), f);
}

// log |x|, to some twelve digits more than T has.
internal Wide<T> logWide(T x) {
    T n;
    let f = reduceByTwo(x, n);
    let divisor = exactSum(T(2), f);
    let quotient = divide(f, divisor.hi);
    let back = times(divisor, widen(quotient));
    let s = Wide<T>(quotient, (f - back.hi - back.lo) / divisor.hi);

    let z = times(s, s);
    let twoThirds = Wide<T>(T(2.0l / 3.0l), PER_WIDTH(-1.9868216e-08, 3.700743415417188e-17l));
    let series = times(z, plus(twoThirds, widen(atanhTail(z.hi))));
    let reduced = times(s, plus(widen(T(2)), series));
    return plus(exactSum(n * T.LN2_HEAD, n * T.LN2_TAIL), reduced);
}

// A logarithm of x, given its value for the case that x is positive and finite.
internal T withLogLimits(T x, T ordinary) {
    let outside = x == T(0) ? -T.infinity() : T.nan();
    let inside = x < T.infinity() ? ordinary : x;
    return x > T(0) ? inside : outside;
}

// 2 ulp.
public T log(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "log";
    default:
        T n;
        let reduced = log1pReduced(reduceByTwo(x, n));
        return withLogLimits(x, fma(n, T.LN2_HEAD, fma(n, T.LN2_TAIL, reduced)));
    }
}

// 3 ulp, and exact for powers of two.
public T log2(T x) {
    __target_switch {
#if PER_WIDTH(1, 0)
    case cuda: __intrinsic_asm "log2";
#endif
    default:
        T n;
        let reduced = log1pReduced(reduceByTwo(x, n));
        return withLogLimits(x, fma(reduced, T(LOG2_E), n));
    }
}

// 3 ulp. The portable code is exact for powers of ten.
public T log10(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "log10";
    case cpp: __intrinsic_asm LIBM(log10);
    default:
        let rounding = PER_WIDTH(-1.010305e-08, 1.098319650216765e-17l);
        let result = times(logWide(x), Wide<T>(T(0.4342944819032518l), rounding));
        return withLogLimits(x, result.hi + result.lo);
    }
}

// 2 ulp.
public T log1p(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "log1p";
    default:
        let sum = exactSum(T(1), x);
        T n;
        let f = reduceByTwo(sum.hi, n);
        // Adds, to first order, what the rounding of 1 + x lost.
        let small = fma(n, T.LN2_TAIL, divide(sum.lo, sum.hi));
        let result = withLogLimits(sum.hi, fma(n, T.LN2_HEAD, log1pReduced(f) + small));
        return abs(x) < T.powerOfTwo(-T.DIGITS) ? x : result;
    }
}

// 4 ulp, of which the portable code needs 2. The special cases are C99's.
public T pow(T x, T y) {
    __target_switch {
    case cuda: __intrinsic_asm "pow";
    case cpp: __intrinsic_asm LIBM(pow);
    default:
        if (x == T(1) || y == T(0)) return T(1);
        if (isnan(x) || isnan(y)) return x + y;
        let whole = trunc(y) == y;
        if (x < T(0) && !isinf(x) && !whole) return T.nan();

        var magnitude = (abs(x) > T(1)) == (y > T(0)) ? T.infinity() : T(0);
        if (x == T(-1)) magnitude = T(1);
        else if (isFiniteNonzero(x)) magnitude = expScaled(times(logWide(x), widen(y)), 0);
        let odd = whole && trunc(T(0.5) * y) != T(0.5) * y;
        return odd ? copysign(magnitude, x) : magnitude;
    }
}

// 3 ulp.
public T asinh(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "asinh";
    case cpp: __intrinsic_asm LIBM(asinh);
    default:
        let a = abs(x);
        if (a > T(SQUARE_DOMINATES)) return copysign(log(a) + T(LN2), x);
        return copysign(log1p(a + divide(a * a, T(1) + sqrt(fma(a, a, T(1))))), x);
    }
}

// 4 ulp.
public T acosh(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "acosh";
    case cpp: __intrinsic_asm LIBM(acosh);
    default:
        if (x > T(SQUARE_DOMINATES)) return log(x) + T(LN2);
        let t = x - T(1);
        return t < T(0) ? T.nan() : log1p(t + sqrt(fma(t, t, t + t)));
    }
}

// 3 ulp.
public T atanh(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "atanh";
    case cpp: __intrinsic_asm LIBM(atanh);
    default:
        let a = abs(x);
        if (a > T(1)) return T.nan();
        return copysign(T(0.5) * log1p(T(2) * fma(a, divide(a, T(1) - a), a)), x);
    }
}
