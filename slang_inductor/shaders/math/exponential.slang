// Exponentials, and the functions built on them.

// e^r - 1 for |r| <= ln(2) / 2.
internal T expm1Reduced(T r) {
    // (e^r - 1 - r) / r^2
    const float c32[] = { 0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646 };
    const double c64[] = {
        0.5l, 0.16666666666666677l, 0.04166666666666669l, 0.008333333333321799l,
        0.0013888888888888837l, 0.00019841269885304097l, 2.4801587289078183e-05l,
        2.755724521778191e-06l, 2.7557321158678057e-07l, 2.5108656635694326e-08l,
        2.089635442293436e-09l,
    };
    return fma(r * r, polynomial(r, PER_WIDTH(c32, c64)), r);
}

// Finds n and r such that x = n ln 2 + r, and returns r.
internal T reduceByLn2(T x, out int n) {
    let whole = round(x * T(LOG2_E));
    n = int(whole);
    return fma(-whole, T.LN2_TAIL, fma(-whole, T.LN2_HEAD, x));
}

// An argument of exp or exp2 beyond this overflows or underflows, yet `scale` still takes it.
internal T clampExponent(T x) {
    let limit = T(T.MAX_EXPONENT + T.DIGITS + 4);
    return atLeast(atMost(x, limit), -limit);
}

// e^x * 2^shift, without overflow in between.
internal T expScaled(Wide<T> x, int shift) {
    let clamped = clampExponent(x.hi);
    int n;
    let r = reduceByLn2(clamped, n);
    return scale(T(1) + expm1Reduced(clamped == x.hi ? r + x.lo : r), n + shift);
}

// 2 ulp.
public T exp(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "exp";
    default:
        int n;
        let r = reduceByLn2(clampExponent(x), n);
        return scale(T(1) + expm1Reduced(r), n);
    }
}

// 2 ulp, and exact for whole numbers.
public T exp2(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "exp2";
    default:
        let clamped = clampExponent(x);
        let whole = round(clamped);
        return scale(T(1) + expm1Reduced((clamped - whole) * T(LN2)), int(whole));
    }
}

// 3 ulp.
public T expm1(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "expm1";
    default:
        int n;
        let r = reduceByLn2(atLeast(atMost(x, PER_WIDTH(89, 710)), T(-40)), n);
        // Works on halves, because 2^n can overflow where the result does not.
        let power = T.powerOfTwo(n - 1);
        let result = T(2) * fma(power, expm1Reduced(r), power - T(0.5));
        return abs(x) < T.powerOfTwo(-T.DIGITS) ? x : result;
    }
}

// 4 ulp. As in eager, it is zero once e^-x overflows.
public T sigmoid(T x) { return divide(T(1), T(1) + exp(-x)); }

// 3 ulp.
public T sinh(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "sinh";
    case cpp: __intrinsic_asm LIBM(sinh);
    default:
        if (abs(x) > T(20)) return copysign(expScaled(widen(abs(x)), -1), x);
        let e = expm1(abs(x));
        return copysign(T(0.5) * (e + divide(e, e + T(1))), x);
    }
}

// 3 ulp.
public T cosh(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "cosh";
    case cpp: __intrinsic_asm LIBM(cosh);
    default:
        let rising = expScaled(widen(abs(x)), -1);
        return rising + divide(T(0.25), rising);
    }
}

// 3 ulp.
public T tanh(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "tanh";
    default:
        int n;
        let r = reduceByLn2(atMost(T(2) * abs(x), T(40)), n);
        let power = T.powerOfTwo(n);
        let e = fma(power, expm1Reduced(r), power - T(1));
        // e / (e + 2), in a form that rounds only once where it nears 1.
        let large = e > T(2);
        let ratio = divide(large ? T(2) : e, e + T(2));
        return copysign(large ? T(1) - ratio : ratio, x);
    }
}
