// Signs, classes, rounding and exponents. All of these are exact.

public T abs(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "fabs";
    case cpp: __intrinsic_asm LIBM(fabs);
    default: return ::abs(x);
    }
}

// Zero for NaN, as torch.sign.
public T sign(T x) { return T(int(x > T(0)) - int(x < T(0))); }

public bool signbit(T x) { return x.bits() < 0; }
public bool isnan(T x) { return x != x; }
public bool isinf(T x) { return abs(x) == T.infinity(); }

internal bool isFiniteNonzero(T x) { return abs(x) > T(0) && abs(x) < T.infinity(); }

public T copysign(T x, T y) {
    __target_switch {
    case cuda: __intrinsic_asm "copysign";
    case cpp: __intrinsic_asm LIBM(copysign);
    default: return signbit(y) ? -abs(x) : abs(x);
    }
}

// `minimum` and `maximum` return NaN if either argument is NaN.
public T minimum(T x, T y) {
    __target_switch {
#if PER_WIDTH(1, 0)
    case cuda: __intrinsic_asm R"([](float x, float y) {
        #if __CUDA_ARCH__ >= 800
            asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
            return x;
        #else
            return x != x || x < y ? x : y;
        #endif
    }($0, $1))";
#endif
    default: return isnan(y) ? y : atMost(x, y);
    }
}

public T maximum(T x, T y) {
    __target_switch {
#if PER_WIDTH(1, 0)
    case cuda: __intrinsic_asm R"([](float x, float y) {
        #if __CUDA_ARCH__ >= 800
            asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
            return x;
        #else
            return x != x || x > y ? x : y;
        #endif
    }($0, $1))";
#endif
    default: return isnan(y) ? y : atLeast(x, y);
    }
}

public T floor(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "floor";
    case cpp: __intrinsic_asm LIBM(floor);
    default: return IS_FLOAT ? ::floor(x) : round(x) - T(int(round(x) > x));
    }
}

public T ceil(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "ceil";
    case cpp: __intrinsic_asm LIBM(ceil);
    default: return IS_FLOAT ? ::ceil(x) : -floor(-x);
    }
}

public T trunc(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "trunc";
    case cpp: __intrinsic_asm LIBM(trunc);
    default: return IS_FLOAT ? ::trunc(x) : copysign(floor(abs(x)), x);
    }
}

// Halves go to the even neighbour.
public T round(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "rint";
    case cpp: __intrinsic_asm LIBM(rint);
    default:
#ifdef D3D12
        if (IS_FLOAT) return ::round(x);
#else
        if (IS_FLOAT) return spirv_asm { result:$$T = OpExtInst glsl450 RoundEven $x };
#endif
        // lavapipe's instructions round doubles wrongly, so all four functions come from this sum.
        let allWhole = T.powerOfTwo(T.DIGITS - 1);
        return abs(x) < allWhole ? copysign(abs(x) + allWhole - allWhole, x) : x;
    }
}

// Vulkan may round the product. Without the decoration, Mesa 26 would merge the parts of a constant
// in a chain of these. Tiles of products do without it, since it slows older AMD GPUs.
public T fma(T x, T y, T z) {
    __target_switch {
    case cuda: __intrinsic_asm "fma";
    case cpp: __intrinsic_asm LIBM(fma);
#ifdef UNFUSED_FMA
    case hlsl:
    case spirv: return x * y + z;
#else
    case spirv:
        return spirv_asm {
            %fused:$$T = OpExtInst glsl450 Fma $x $y $z;
            OpDecorate %fused NoContraction;
            result:$$T = OpCopyObject %fused
        };
#endif
    default: return ::fma(x, y, z);
    }
}

public T nextafter(T x, T toward) {
    if (isnan(x) || isnan(toward)) return x + toward;
    // Compares integers, because Vulkan may take any subnormal number for zero.
    let from = ordinal(x);
    let to = ordinal(toward);
    if (from == to) return toward;
    if (from == 0) return T.fromBits(to > 0 ? 1 : T.signBit() + 1);
    return T.fromBits(x.bits() + ((from < to) == (from > 0) ? 1 : -1));
}

// Counts the numbers from zero to x, downward for a negative x.
internal int64_t ordinal(T x) { return signbit(x) ? T.signBit() - x.bits() : x.bits(); }

public T ldexp(T x, int n) {
    int exponent;
    let significand = copysign(decompose(x, exponent), x);
    // Clamping n first keeps the sum from overflowing.
    exponent += within(n, 4 * T.MAX_EXPONENT);
    return isFiniteNonzero(x) ? scale(significand, within(exponent, 2 * T.MAX_EXPONENT - 2)) : x;
}

// In [0.5, 1) in magnitude. Zeros, infinities and NaN are returned as they are, with exponent 0.
public T frexpMantissa(T x) {
    int exponent;
    return isFiniteNonzero(x) ? copysign(decompose(x, exponent) * T(0.5), x) : x;
}

public int frexpExponent(T x) {
    int exponent;
    decompose(x, exponent);
    return isFiniteNonzero(x) ? exponent + 1 : 0;
}
