// Float functions on the GPU's approximate instructions, for results that are rounded to 16 bits.
//
// The relative error is at most 1e-5 for a normal result; a subnormal one may be flushed. NaN,
// infinities and zeros come out as in `math`. The CPU has no such instructions, and uses `math`.
implementing math;

public namespace quick {

// Zero for |x| > 2^126.
internal float reciprocal(float x) {
    __target_switch {
    case cuda: __intrinsic_asm R"([](float x) {
        asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
        return x;
    }($0))";
    default: return 1.0 / x;
    }
}

// Near x = 1 its error is absolute, up to 2^-21.
internal float log2(float x) {
    __target_switch {
    case cuda: __intrinsic_asm "__log2f($0)";
    default: return math.withLogLimits(x, ::log2(x));
    }
}

public float exp2(float x) {
    __target_switch {
    case cuda: __intrinsic_asm R"([](float x) {
        asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
        return x;
    }($0))";
    case cpp: return math.exp2(x);
    default: return ::exp2(x);
    }
}

public float exp(float x) {
    __target_switch {
    case cpp: return math.exp(x);
    default: return exp2(x * float(math.LOG2_E));
    }
}

public float log(float x) {
    __target_switch {
    case cpp: return math.log(x);
    default:
        // log(1 + f) / f on [-1/16, 1/16]
        const float series32[] = { 0.99999964, -0.49999875, 0.33410802, -0.25097278 };
        let f = x - 1.0;
        let near = f * math.polynomial(f, series32);
        let far = log2(x) * float(math.LN2);
        return math.abs(f) < 0.0625 ? near : far;
    }
}

// Not exact even for 6 / 3, so the result must not be rounded to a whole number or compared.
public float divide(float x, float y) {
    __target_switch {
    case cuda: __intrinsic_asm R"([](float x, float y) {
        asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
        return x;
    }($0, $1))";
    case cpp: return x / y;
    default:
        // The reciprocal of a huge divisor would be flushed.
        let factor = math.abs(y) > 0x1p126 ? 0.25 : 1.0;
        return (x * factor) / (y * factor);
    }
}

public float sqrt(float x) {
    __target_switch {
    case cuda: __intrinsic_asm R"([](float x) {
        asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
        return x;
    }($0))";
    case cpp: return math.sqrt(x);
    default: return x < 0.0 ? float.nan() : ::sqrt(x);
    }
}

public float rsqrt(float x) { return math.rsqrt(x); }

public float sigmoid(float x) { return reciprocal(1.0 + exp(-x)); }

// Below this, tanh and erf take two terms of their series, because 1 - something cancels.
internal static const float SERIES_LIMIT = 0.08;

// Near saturation the absolute error is 2e-7 at most, which tanh.approx is far from.
public float tanh(float x) {
    __target_switch {
    case cpp: return math.tanh(x);
    default:
        let a = math.abs(x);
        let near = a * math.fma(a * a, -1.0 / 3.0, 1.0);
        let far = math.fma(reciprocal(1.0 + exp2(a * float(2.0l * math.LOG2_E))), -2.0, 1.0);
        return math.copysign(a < SERIES_LIMIT ? near : far, x);
    }
}

// Near saturation the absolute error is 2e-7 at most.
public float erf(float x) {
    __target_switch {
    case cpp: return math.erf(x);
    default:
        // log2(erfc(a)) / a on [0.08, 4], weighted by its effect. Beyond 4 it keeps falling.
        const float c32[] = { -1.6278675, -0.91886914, -0.14759132, 0.028637651, -0.002692954 };
        let a = math.abs(x);
        let near = a * math.fma(a * a, -0.37612639, 1.1283792);
        let far = 1.0 - exp2(a * math.polynomial(a, c32));
        return math.copysign(a < SERIES_LIMIT ? near : far, x);
    }
}

}
