// Signs, classes, rounding and exponents. All of these are exact.
implementing math;

public namespace math {

public T abs<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "fabs($0)";
    case cpp: __intrinsic_asm "LIBM(fabs)($0)";
    default: return ::abs(x);
    }
}

// Zero for NaN, as torch.sign.
public T sign<T : Real>(T x) { return T(int(x > T(0)) - int(x < T(0))); }

public bool signbit<T : Real>(T x) { return x.bits() < 0; }
public bool isnan<T : Real>(T x) { return x != x; }
public bool isinf<T : Real>(T x) { return abs(x) == infinity<T>(); }

internal bool isFiniteNonzero<T : Real>(T x) { return abs(x) > T(0) && abs(x) < infinity<T>(); }

public T copysign<T : Real>(T x, T y) {
    __target_switch {
    case cuda: __intrinsic_asm "copysign($0, $1)";
    case cpp: __intrinsic_asm "LIBM(copysign)($0, $1)";
    default: return signbit(y) ? -abs(x) : abs(x);
    }
}

// `minimum` and `maximum` return NaN if either argument is NaN.
public T minimum<T : Real>(T x, T y) {
    __target_switch {
    case cuda: if (T is float) return minimumOnCuda(x, y);
    default: break;
    }
    return isnan(y) ? y : atMost(x, y);
}

internal T minimumOnCuda<T : Real>(T x, T y) {
    __intrinsic_asm R"([](float x, float y) {
#if __CUDA_ARCH__ >= 800
        asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
        return x;
#else
        return x != x || x < y ? x : y;
#endif
    }($0, $1))";
}

public T maximum<T : Real>(T x, T y) {
    __target_switch {
    case cuda: if (T is float) return maximumOnCuda(x, y);
    default: break;
    }
    return isnan(y) ? y : atLeast(x, y);
}

internal T maximumOnCuda<T : Real>(T x, T y) {
    __intrinsic_asm R"([](float x, float y) {
#if __CUDA_ARCH__ >= 800
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
        return x;
#else
        return x != x || x > y ? x : y;
#endif
    }($0, $1))";
}

public T floor<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "floor($0)";
    case cpp: __intrinsic_asm "LIBM(floor)($0)";
    default: return T is float ? ::floor(x) : round(x) - T(int(round(x) > x));
    }
}

public T ceil<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "ceil($0)";
    case cpp: __intrinsic_asm "LIBM(ceil)($0)";
    default: return T is float ? ::ceil(x) : -floor(-x);
    }
}

public T trunc<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "trunc($0)";
    case cpp: __intrinsic_asm "LIBM(trunc)($0)";
    default: return T is float ? ::trunc(x) : copysign(floor(abs(x)), x);
    }
}

// Halves go to the even neighbour.
public T round<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "rint($0)";
    case cpp: __intrinsic_asm "LIBM(rint)($0)";
    default:
        if (T is float) return spirv_asm { result:$$T = OpExtInst glsl450 RoundEven $x };
        // lavapipe's instructions round doubles wrongly, so all four functions come from this sum.
        let allWhole = T.powerOfTwo(T.DIGITS - 1);
        return abs(x) < allWhole ? copysign(abs(x) + allWhole - allWhole, x) : x;
    }
}

// Vulkan may round the product, and lavapipe does.
public T fma<T : Real>(T x, T y, T z) {
    __target_switch {
    case cuda: __intrinsic_asm "fma($0, $1, $2)";
    case cpp: __intrinsic_asm "LIBM(fma)($0, $1, $2)";
    default: return ::fma(x, y, z);
    }
}

public T nextafter<T : Real>(T x, T toward) {
    if (isnan(x) || isnan(toward)) return x + toward;
    // Compares integers, because Vulkan may take any subnormal number for zero.
    let from = ordinal(x);
    let to = ordinal(toward);
    if (from == to) return toward;
    if (from == 0) return T.fromBits(to > 0 ? 1 : signBit<T>() + 1);
    return T.fromBits(x.bits() + ((from < to) == (from > 0) ? 1 : -1));
}

internal int64_t signBit<T : Real>() { return -1ll << (8 * sizeof(T) - 1); }

// Counts the numbers from zero to x, downward for a negative x.
internal int64_t ordinal<T : Real>(T x) { return signbit(x) ? signBit<T>() - x.bits() : x.bits(); }

public T ldexp<T : Real>(T x, int n) {
    int exponent;
    let significand = copysign(decompose(x, exponent), x);
    // Clamping n first keeps the sum from overflowing.
    exponent += within(n, 4 * T.MAX_EXPONENT);
    return isFiniteNonzero(x) ? scale(significand, within(exponent, 2 * T.MAX_EXPONENT - 2)) : x;
}

internal int within(int n, int limit) { return n < -limit ? -limit : n > limit ? limit : n; }

// In [0.5, 1) in magnitude. Zeros, infinities and NaN are returned as they are, with exponent 0.
public T frexpMantissa<T : Real>(T x) {
    int exponent;
    return isFiniteNonzero(x) ? copysign(decompose(x, exponent) * T(0.5), x) : x;
}

public int frexpExponent<T : Real>(T x) {
    int exponent;
    decompose(x, exponent);
    return isFiniteNonzero(x) ? exponent + 1 : 0;
}

}
