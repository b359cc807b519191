// Exponentials, and the functions built on them.
implementing math;

public namespace math {

internal static const double LN2 = 0.6931471805599453l;
internal static const double LOG2_E = 1.4426950408889634l;

// ln 2 in two parts. The first is so short that its product with any exponent is exact.
internal T ln2Head<T : Real>() { return perWidth<T>(0.69314575, 0.6931471805601177l); }
internal T ln2Tail<T : Real>() { return perWidth<T>(1.4286068e-06, -1.7239444525614835e-13l); }

// e^r - 1 for |r| <= ln(2) / 2.
internal T expm1Reduced<T : Real>(T r) {
    // (e^r - 1 - r) / r^2
    const float c32[] = { 0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646 };
    const double c64[] = {
        0.5l, 0.16666666666666677l, 0.04166666666666669l, 0.008333333333321799l,
        0.0013888888888888837l, 0.00019841269885304097l, 2.4801587289078183e-05l,
        2.755724521778191e-06l, 2.7557321158678057e-07l, 2.5108656635694326e-08l,
        2.089635442293436e-09l,
    };
    return fma(r * r, polynomial(r, c32, c64), r);
}

// Finds n and r such that x = n ln 2 + r, and returns r.
internal T reduceByLn2<T : Real>(T x, out int n) {
    let whole = round(x * T.of(LOG2_E));
    n = whole.toInt32();
    return fma(-whole, ln2Tail<T>(), fma(-whole, ln2Head<T>(), x));
}

// An argument of exp or exp2 beyond this overflows or underflows, yet `scale` still takes it.
internal T clampExponent<T : Real>(T x) {
    let limit = T(T.MAX_EXPONENT + T.DIGITS + 4);
    return atLeast(atMost(x, limit), -limit);
}

// e^x * 2^shift, without overflow in between.
internal T expScaled<T : Real>(Wide<T> x, int shift) {
    let clamped = clampExponent(x.hi);
    int n;
    let r = reduceByLn2(clamped, n);
    return scale(T(1) + expm1Reduced(clamped == x.hi ? r + x.lo : r), n + shift);
}

// 2 ulp.
public T exp<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "exp($0)";
    default:
        int n;
        let r = reduceByLn2(clampExponent(x), n);
        return scale(T(1) + expm1Reduced(r), n);
    }
}

// 2 ulp, and exact for whole numbers.
public T exp2<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "exp2($0)";
    default:
        let clamped = clampExponent(x);
        let whole = round(clamped);
        return scale(T(1) + expm1Reduced((clamped - whole) * T.of(LN2)), whole.toInt32());
    }
}

// 3 ulp.
public T expm1<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "expm1($0)";
    default:
        int n;
        let r = reduceByLn2(atLeast(atMost(x, perWidth<T>(89, 710)), T(-40)), n);
        // Works on halves, because 2^n can overflow where the result does not.
        let power = T.powerOfTwo(n - 1);
        let result = T(2) * fma(power, expm1Reduced(r), power - T(0.5));
        return abs(x) < T.powerOfTwo(-T.DIGITS) ? x : result;
    }
}

// 4 ulp.
public T sigmoid<T : Real>(T x) { return divide(T(1), T(1) + exp(-x)); }

// 3 ulp.
public T sinh<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "sinh($0)";
    case cpp: __intrinsic_asm "LIBM(sinh)($0)";
    default:
        if (abs(x) > T(20)) return copysign(expScaled(Wide<T>(abs(x), T(0)), -1), x);
        let e = expm1(abs(x));
        return copysign(T(0.5) * (e + divide(e, e + T(1))), x);
    }
}

// 3 ulp.
public T cosh<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "cosh($0)";
    case cpp: __intrinsic_asm "LIBM(cosh)($0)";
    default:
        let rising = expScaled(Wide<T>(abs(x), T(0)), -1);
        return rising + divide(T(0.25), rising);
    }
}

// 3 ulp.
public T tanh<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "tanh($0)";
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

}
