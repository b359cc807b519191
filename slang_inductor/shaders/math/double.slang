// The layout of a double, and the double instance of every function.
implementing math;

internal extension double {
    static const int DIGITS = 53;
    static const int MAX_EXPONENT = 1023;
    static const double LN2_HEAD = 0.6931471805601177l;
    static const double LN2_TAIL = -1.7239444525614835e-13l;

    static double infinity() { return fromBits(0x7ffll << 52); }
    static double nan() { return fromBits(0xfffll << 51); }
    static double powerOfTwo(int n) { return fromBits(int64_t(n + 1023) << 52); }
    static double fromBits(int64_t bits) { return bit_cast<double>(bits); }
    static int64_t signBit() { return int64_t(1ull << 63); }
    int64_t bits() { return bit_cast<int64_t>(this); }

    double significand() { return fromBits((bits() & 0xfffffffffffffll) | (0x3ffll << 52)); }
    int exponent() { return (int(uint64_t(bits()) >> 52) & 0x7ff) - 1023; }
    double upperHalf() { return fromBits(bits() & ~0x7ffffffll); }
}

#define T double
#define IS_FLOAT false
#define PER_WIDTH(ifFloat, ifDouble) ifDouble
#include "functions.slang"
