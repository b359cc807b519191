// Quotients, remainders and square roots.
//
// LOOSE_DIVISION marks a Vulkan device whose division and square root are approximate. There
// Newton steps on exact residuals recover the correctly rounded result.

// c - a * b, rounded once, where the product is near c.
internal T residual(T a, T b, T c) {
#ifdef UNFUSED_FMA
    // Dekker's product. Its halves must be rounded, or the lower ones' product is inexact.
    let a1 = T.fromBits(a.bits() + (1ll << (T.DIGITS - 1) / 2)).upperHalf();
    let b1 = T.fromBits(b.bits() + (1ll << (T.DIGITS - 1) / 2)).upperHalf();
    let a2 = a - a1;
    let b2 = b - b1;
    let product = a * b;
    return (c - product) - (a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2);
#else
    return fma(-a, b, c);
#endif
}

public T divide(T x, T y) {
#if defined(LOOSE_DIVISION) && defined(UNFUSED_FMA)
    // Significands keep the halves in the normal range.
    int xExponent, yExponent;
    let a = decompose(x, xExponent);
    let b = decompose(y, yExponent);
    let inverse = T(1) / b;
    var q = a * inverse;
    for (int i = 0; i < PER_WIDTH(1, 2); i++) q = fma(residual(b, q, a), inverse, q);
    // That step rounds twice, so a neighbour may be nearer.
    let rest = residual(b, q, a);
    let neighbour = T.fromBits(q.bits() + (rest > T(0) ? 1 : -1));
    q = abs(residual(b, neighbour, a)) < abs(rest) ? neighbour : q;
    let sign = copysign(T(1), y);
    q = copysign(scale(q, within(xExponent - yExponent, 2 * T.MAX_EXPONENT - 2)), x) * sign;
    return !isFiniteNonzero(y) ? x * (T(1) / y) : isFiniteNonzero(x) ? q : x * sign;
#elif defined(LOOSE_DIVISION)
    // Scaling both keeps the reciprocal and the residual in the normal range.
    let large = T.powerOfTwo(T.MAX_EXPONENT / 2);
    let small = T.powerOfTwo(-T.MAX_EXPONENT / 2);
    var factor = abs(x) < small || abs(y) < small ? T.powerOfTwo(2 * T.DIGITS) : T(1);
    factor = abs(y) > large ? T(0.125) : factor;
    let a = x * factor;
    let b = y * factor;

    let estimate = T(1) / b;
    var inverse = fma(fma(-b, estimate, T(1)), estimate, estimate);
    // Vulkan promises a double only the precision of a float.
    if (!IS_FLOAT) inverse = fma(fma(-b, inverse, T(1)), inverse, inverse);
    // Newton's step can round the wrong way for one divisor: that whose digits are all ones.
    if (b.significand() == T(2) - T.powerOfTwo(1 - T.DIGITS))
        inverse = T.fromBits(inverse.bits() | 1);
    let rough = a * (isFiniteNonzero(b) ? inverse : estimate);
    return isFiniteNonzero(rough) ? fma(fma(-b, rough, a), inverse, rough) : rough;
#elif defined(FOLDS_ZERO_QUOTIENTS)
    // Lavapipe takes a constant zero over anything for +0, and anything over it for undefined.
    let inverse = y == T(0) ? T.infinity() : isnan(y) ? y : T(1);
    return x == T(0) || y == T(0) ? x * copysign(inverse, y) : x / y;
#else
    return x / y;
#endif
}

public T sqrt(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "sqrt";
    case cpp: __intrinsic_asm LIBM(sqrt);
    default:
#ifdef LOOSE_DIVISION
        let small = x < T.powerOfTwo(-T.MAX_EXPONENT / 2);
#ifdef UNFUSED_FMA
        let large = x > T.powerOfTwo(T.MAX_EXPONENT / 2);  // A product of halves could overflow.
#else
        let large = false;
#endif
        let a = small ? x * T.powerOfTwo(4 * T.DIGITS) : large ? x * T(0.25) : x;
#ifdef D3D12
        // Its rsqrt is for floats, so the exponent is halved apart.
        let halved = IS_FLOAT ? 0 : a.exponent() >> 1;
        let scaled = a * T.powerOfTwo(-halved) * T.powerOfTwo(-halved);
        var inverse = T(::rsqrt(float(scaled))) * T.powerOfTwo(-halved);
#else
        var inverse = ::rsqrt(a);
#endif
        if (!IS_FLOAT) inverse *= fma(T(-0.5) * a * inverse, inverse, T(1.5));
        var root = a * inverse;
        root = fma(residual(root, root, a), T(0.5) * inverse, root);
        // Tuckerman's test decides the last digit.
        let below = T.fromBits(root.bits() - 1);
        let above = T.fromBits(root.bits() + 1);
        let isLow = residual(above, root, a) > T(0);
        root = residual(below, root, a) <= T(0) ? below : isLow ? above : root;
        root = small ? root * T.powerOfTwo(-2 * T.DIGITS) : large ? root + root : root;
        return x < T(0) ? T.nan() : isFiniteNonzero(x) ? root : x;
#else
        return x < T(0) ? T.nan() : ::sqrt(x);
#endif
    }
}

// 2 ulp.
public T rsqrt(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "rsqrt";
    case cpp: return T(1) / sqrt(x);
    default:
        if (!IS_FLOAT) return divide(T(1), sqrt(x));
        return x > T(0) ? ::rsqrt(x) : x == T(0) ? copysign(T.infinity(), x) : T.nan();
    }
}

// 3 ulp.
public T hypot(T x, T y) {
    __target_switch {
    case cpp: __intrinsic_asm LIBM(hypot);
    default:
        let n = within(atLeast(abs(x), abs(y)).exponent(), T.MAX_EXPONENT - 1);
        let a = x * T.powerOfTwo(-n);
        let b = y * T.powerOfTwo(-n);
        return isinf(x) || isinf(y) ? T.infinity() : sqrt(fma(a, a, b * b)) * T.powerOfTwo(n);
    }
}

// Exact, with the sign of x.
public T fmod(T x, T y) {
    __target_switch {
    case cuda: __intrinsic_asm "fmod";
    case cpp: __intrinsic_asm LIBM(fmod);
    default:
        if (abs(x) < abs(y)) return x;
        if (!isFiniteNonzero(x) || !isFiniteNonzero(y)) return T.nan();
        // Long division of the significands, by as many bits a step as 64 have room for.
        int xExponent, yExponent;
        var rest = integerSignificand(x, xExponent);
        let divisor = integerSignificand(y, yExponent);
        var remaining = xExponent - yExponent;
        do {
            let step = within(remaining, 64 - T.DIGITS);
            rest = (rest << step) % divisor;
            remaining -= step;
        } while (remaining > 0);
        return copysign(scale(T(int64_t(rest)), yExponent), x);
    }
}

// |x| is the result times 2^exponent.
internal uint64_t integerSignificand(T x, out int exponent) {
    let one = 1ll << (T.DIGITS - 1);
    let fraction = decompose(x, exponent).bits() & (one - 1);
    exponent -= T.DIGITS - 1;
    return uint64_t(one | fraction);
}

// With the sign of y, as torch.remainder.
public T remainder(T x, T y) {
    let rest = fmod(x, y);
    return rest != T(0) && (rest < T(0)) != (y < T(0)) ? rest + y : rest;
}

// The quotient that goes with `remainder`. floor(x / y) is one too large where x / y rounds up to
// a whole number.
public T floorDivide(T x, T y) {
    let rest = fmod(x, y);
    var quotient = divide(x - rest, y);
    if (rest != T(0) && (rest < T(0)) != (y < T(0))) quotient -= T(1);
    if (y == T(0)) return divide(x, y);
    if (quotient == T(0)) return signbit(x) == signbit(y) ? abs(quotient) : -abs(quotient);
    let whole = floor(quotient);
    return quotient - whole > T(0.5) ? whole + T(1) : whole;
}
