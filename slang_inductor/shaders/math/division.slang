// Quotients, remainders and square roots.
//
// LOOSE_DIVISION marks a Vulkan device whose division and square root are approximate, and whose
// fma is fused. There Newton steps on exact residuals recover the correctly rounded result.
implementing math;

public namespace math {

public T divide<T : Real>(T x, T y) {
#ifdef LOOSE_DIVISION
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
    if (T is double) inverse = fma(fma(-b, inverse, T(1)), inverse, inverse);
    let rough = a * inverse;
    return isFiniteNonzero(rough) ? fma(fma(-b, rough, a), inverse, rough) : a * estimate;
#else
    return x / y;
#endif
}

public T sqrt<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "sqrt($0)";
    case cpp: __intrinsic_asm "LIBM(sqrt)($0)";
    default:
#ifdef LOOSE_DIVISION
        let small = x < T.powerOfTwo(-T.MAX_EXPONENT / 2);
        let a = small ? x * T.powerOfTwo(4 * T.DIGITS) : x;
        var inverse = ::rsqrt(a);
        if (T is double) inverse *= fma(T(-0.5) * a * inverse, inverse, T(1.5));
        var root = a * inverse;
        root = fma(fma(-root, root, a), T(0.5) * inverse, root);
        root = fma(fma(-root, root, a), T(0.5) * inverse, root);
        root = small ? root * T.powerOfTwo(-2 * T.DIGITS) : root;
        return x < T(0) ? nan<T>() : isFiniteNonzero(x) ? root : x;
#else
        return x < T(0) ? nan<T>() : ::sqrt(x);
#endif
    }
}

// 2 ulp.
public T rsqrt<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "rsqrt($0)";
    case cpp: return T(1) / sqrt(x);
    default:
        if (T is double) return divide(T(1), sqrt(x));
        return x > T(0) ? ::rsqrt(x) : x == T(0) ? copysign(infinity<T>(), x) : nan<T>();
    }
}

// 3 ulp.
public T hypot<T : Real>(T x, T y) {
    __target_switch {
    case cuda: __intrinsic_asm "hypot($0, $1)";
    case cpp: __intrinsic_asm "LIBM(hypot)($0, $1)";
    default:
        let n = within(atLeast(abs(x), abs(y)).exponent(), T.MAX_EXPONENT - 1);
        let a = x * T.powerOfTwo(-n);
        let b = y * T.powerOfTwo(-n);
        return isinf(x) || isinf(y) ? infinity<T>() : sqrt(fma(a, a, b * b)) * T.powerOfTwo(n);
    }
}

// Exact, with the sign of x.
public T fmod<T : Real>(T x, T y) {
    __target_switch {
    case cuda: __intrinsic_asm "fmod($0, $1)";
    case cpp: __intrinsic_asm "LIBM(fmod)($0, $1)";
    default:
        if (abs(x) < abs(y)) return x;
        if (!isFiniteNonzero(x) || !isFiniteNonzero(y)) return nan<T>();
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
internal uint64_t integerSignificand<T : Real>(T x, out int exponent) {
    let one = 1ll << (T.DIGITS - 1);
    let fraction = decompose(x, exponent).bits() & (one - 1);
    exponent -= T.DIGITS - 1;
    return uint64_t(one | fraction);
}

// With the sign of y, as torch.remainder.
public T remainder<T : Real>(T x, T y) {
    let rest = fmod(x, y);
    return rest != T(0) && (rest < T(0)) != (y < T(0)) ? rest + y : rest;
}

// The quotient that goes with `remainder`. floor(x / y) is one too large where x / y rounds up to
// a whole number.
public T floorDivide<T : Real>(T x, T y) {
    let rest = fmod(x, y);
    var quotient = divide(x - rest, y);
    if (rest != T(0) && (rest < T(0)) != (y < T(0))) quotient -= T(1);
    if (y == T(0)) return divide(x, y);
    if (quotient == T(0)) return signbit(x) == signbit(y) ? abs(quotient) : -abs(quotient);
    let whole = floor(quotient);
    return quotient - whole > T(0.5) ? whole + T(1) : whole;
}

}
