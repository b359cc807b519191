// What does not depend on the width: constants and integer arithmetic.
implementing math;

namespace math {

// T(PI) and the like fold, and so leave no double in float code.
internal static const double PI = 3.141592653589793l;
internal static const double LN2 = 0.6931471805599453l;
internal static const double LOG2_E = 1.4426950408889634l;

// Above this, x^2 + 1 and x^2 - 1 round to x^2, which may overflow.
internal static const float SQUARE_DOMINATES = 0x1p28;

// The unevaluated sum hi + lo, in which lo is at most a few ulp of hi.
internal struct Wide<Part> {
    Part hi;
    Part lo;
}

internal int within(int n, int limit) { return n < -limit ? -limit : n > limit ? limit : n; }

// 64 digits of 2 / pi at a time. Word 2 is the first after the point. A table would cost each
// thread a private copy on some drivers.
internal uint64_t twoOverPi(int word) {
    switch (word) {
    case 2: return 0xa2f9836e4e441529ull;
    case 3: return 0xfc2757d1f534ddc0ull;
    case 4: return 0xdb6295993c439041ull;
    case 5: return 0xfe5163abdebbc561ull;
    case 6: return 0xb7246e3a424dd2e0ull;
    case 7: return 0x06492eea09d1921cull;
    case 8: return 0xfe1deb1cb129a73eull;
    case 9: return 0xe88235f52ebb4484ull;
    case 10: return 0xe99c7026b45f7e41ull;
    case 11: return 0x3991d639835339f4ull;
    case 12: return 0x9c845f8bbdf9283bull;
    case 13: return 0x1ff897ffde05980full;
    case 14: return 0xef2f118b5a0a6d1full;
    case 15: return 0x6d367ecf27cb09b7ull;
    case 16: return 0x4f463f669e5fea2dull;
    case 17: return 0x7527bac7ebe5f17bull;
    case 18: return 0x3d0739f78a5292eaull;
    case 19: return 0x6bfb5fb11f8d5d08ull;
    case 20: return 0x56033046fc7b6babull;
    default: return 0;
    }
}

internal uint productHigh(uint a, uint b) { return uint(uint64_t(a) * b >> 32); }

// The upper half of the 128-bit product.
internal uint64_t multiplyHigh(uint64_t a, uint64_t b) {
    let a0 = uint64_t(uint(a));
    let a1 = a >> 32;
    let b0 = uint64_t(uint(b));
    let b1 = b >> 32;
    let middle = a1 * b0 + (a0 * b0 >> 32);
    return a1 * b1 + (middle >> 32) + ((a0 * b1 + uint(middle)) >> 32);
}

// The upper half of the 128-bit number (high, low), shifted left by 0 to 63.
internal uint64_t shiftLeft(uint64_t high, uint64_t low, int count) {
    return high << count | low >> 1 >> (63 - count);
}

}
