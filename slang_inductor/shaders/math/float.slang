// The layout of a float, and the float instance of every function.
implementing math;

internal extension float {
    static const int DIGITS = 24;  // of the significand, with its leading one
    static const int MAX_EXPONENT = 127;
    // ln 2 in two parts. The first is so short that its product with any exponent is exact.
    static const float LN2_HEAD = 0.69314575;
    static const float LN2_TAIL = 1.4286068e-06;

    static float infinity() { return asfloat(0x7f800000); }
    static float nan() { return asfloat(0x7fc00000); }
    static float powerOfTwo(int n) { return asfloat((n + 127) << 23); }  // for a normal result
    static float fromBits(int64_t bits) { return asfloat(int(bits)); }
    static int64_t signBit() { return -1ll << 31; }
    int64_t bits() { return asint(this); }

    // A normal number's magnitude is significand() * 2^exponent(), with the former in [1, 2).
    float significand() { return asfloat((asint(this) & 0x7fffff) | 0x3f800000); }
    int exponent() { return ((asint(this) >> 23) & 0xff) - 127; }
    // The leading DIGITS / 2 digits.
    float upperHalf() { return asfloat(asint(this) & ~0xfff); }
}

#define T float
#define IS_FLOAT true
#define PER_WIDTH(ifFloat, ifDouble) ifFloat
#include "functions.slang"
