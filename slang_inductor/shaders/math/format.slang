// What differs between float and double, so that every algorithm is written once.
implementing math;

public namespace math {

public interface IFormat {
    static const int DIGITS;  // of the significand, with its leading one
    static const int MAX_EXPONENT;

    // `T(0.1l)` would round through float. This does not, and leaves no double in float code.
    static This of(double constant);
    static This fromBits(int64_t bits);
    static This powerOfTwo(int n);  // for a normal result

    int toInt32();
    int64_t bits();  // sign-extended
    // A normal number's magnitude is significand() * 2^exponent(), with the former in [1, 2).
    This significand();
    int exponent();
    This upperHalf();  // the leading DIGITS / 2 digits
}

public typealias Real = __BuiltinFloatingPointType & IFormat;

}

// Slang exports public methods from its C++, and then the compiler may not inline them itself.
public extension float : math.IFormat {
    public static const int DIGITS = 24;
    public static const int MAX_EXPONENT = 127;

    [ForceInline] public static float of(double constant) { return float(constant); }
    [ForceInline] public static float fromBits(int64_t bits) { return asfloat(int(bits)); }
    [ForceInline] public static float powerOfTwo(int n) { return asfloat((n + 127) << 23); }
    [ForceInline] public int toInt32() { return int(this); }
    [ForceInline] public int64_t bits() { return asint(this); }
    [ForceInline] public float significand() {
        return asfloat((asint(this) & 0x7fffff) | 0x3f800000);
    }
    [ForceInline] public int exponent() { return ((asint(this) >> 23) & 0xff) - 127; }
    [ForceInline] public float upperHalf() { return asfloat(asint(this) & ~0xfff); }
}

public extension double : math.IFormat {
    public static const int DIGITS = 53;
    public static const int MAX_EXPONENT = 1023;

    [ForceInline] public static double of(double constant) { return constant; }
    [ForceInline] public static double fromBits(int64_t bits) { return bit_cast<double>(bits); }
    [ForceInline] public static double powerOfTwo(int n) {
        return fromBits(int64_t(n + 1023) << 52);
    }
    [ForceInline] public int toInt32() { return int(this); }
    [ForceInline] public int64_t bits() { return bit_cast<int64_t>(this); }
    [ForceInline] public double significand() {
        return fromBits((bits() & 0xfffffffffffffll) | 0x3ffll << 52);
    }
    [ForceInline] public int exponent() { return (int(uint64_t(bits()) >> 52) & 0x7ff) - 1023; }
    [ForceInline] public double upperHalf() { return fromBits(bits() & ~0x7ffffffll); }
}

namespace math {

internal T infinity<T : Real>() { return T(asfloat(0x7f800000)); }
internal T nan<T : Real>() { return T(asfloat(0x7fc00000)); }

[ForceInline]
internal T perWidth<T : Real>(float ifFloat, double ifDouble) {
    if (T is float) return T(ifFloat);
    return T.of(ifDouble);
}

// Unlike `minimum` and `maximum`, these are one instruction on a CPU. They pass on a NaN in x.
internal T atMost<T : Real>(T x, T limit) { return limit < x ? limit : x; }
internal T atLeast<T : Real>(T x, T limit) { return limit > x ? limit : x; }

// x * 2^n, for |n| up to 2 (MAX_EXPONENT - 1). With x near 1, only the second product rounds.
internal T scale<T : Real>(T x, int n) {
    return x * T.powerOfTwo(n >> 1) * T.powerOfTwo(n - (n >> 1));
}

// As x.significand() and x.exponent(), but right for subnormal numbers too.
internal T decompose<T : Real>(T x, out int exponent) {
    let subnormal = abs(x) < T.powerOfTwo(1 - T.MAX_EXPONENT);
    let normal = x * (subnormal ? T.powerOfTwo(T.DIGITS) : T(1));
    exponent = normal.exponent() - (subnormal ? T.DIGITS : 0);
    return normal.significand();
}

// c[0] + c[1] x + c[2] x^2 + ...
[ForceInline]
internal T polynomial<T : Real, C : Real, let N : int>(T x, C c[N]) {
    var sum = __realCast<T>(c[N - 1]);
    [ForceUnroll]
    for (int i = N - 2; i >= 0; i--) sum = fma(sum, x, __realCast<T>(c[i]));
    return sum;
}

// Each width has its own coefficients: a near-minimax fit of the lowest degree that serves it.
[ForceInline]
internal T polynomial<T : Real, let N : int, let M : int>(T x, float c32[N], double c64[M]) {
    if (T is float) return polynomial(x, c32);
    return polynomial(x, c64);
}

}
