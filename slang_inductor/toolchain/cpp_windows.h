// What a C runtime would bring to a DLL. A kernel is linked to the system's DLLs alone.

#include <stddef.h>
#include <stdint.h>

// Slang's prelude includes <intrin.h> for this one function, and that takes a second.
#define __INTRIN_H_
#define _InterlockedExchangeAdd __sync_fetch_and_add
// Windows' lgamma writes no global.
#define __builtin_lgamma_r(x, sign) __builtin_lgamma(x)

void* operator new(size_t size) { return __builtin_malloc(size); }
void operator delete(void* memory) noexcept { __builtin_free(memory); }
void operator delete(void* memory, size_t) noexcept { __builtin_free(memory); }

extern "C" {

float own_frexpf(float x, int* exponent) { return __builtin_frexp(x, exponent); }
float own_ldexpf(float x, int exponent) { return __builtin_ldexp(x, exponent); }

// The copy keeps clang from joining the two calls again.
#define SINCOS(T, f) \
    void own_sincos##f(T x, T* sine, T* cosine) { \
        volatile T copy = x; \
        *sine = __builtin_sin##f(x); \
        *cosine = __builtin_cos##f(copy); \
    }
SINCOS(double, )
SINCOS(float, f)
#undef SINCOS

// Few processors round a double to a half, and some have no halves at all.
_Float16 __truncdfhf2(double x) {
    double size = __builtin_fabs(x);
    uint16_t bits = size != size ? 0x7e00 : 0x7c00;
    if (size < 65520) {
        int exponent = size < 0x1p-14 ? -14 : __builtin_ilogb(size);
        bits = ((exponent + 14) << 10) + int(__builtin_rint(__builtin_ldexp(size, 10 - exponent)));
    }
    return __builtin_bit_cast(_Float16, uint16_t(bits | (__builtin_signbit(x) ? 0x8000 : 0)));
}

_Float16 __truncsfhf2(float x) { return __truncdfhf2(x); }

float __extendhfsf2(_Float16 x) {
    int bits = __builtin_bit_cast(uint16_t, x), exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? __builtin_nanf("") : __builtin_inff())
                 : exponent     ? __builtin_ldexp(1024 + fraction, exponent - 25)
                                : fraction * 0x1p-24;
    return bits & 0x8000 ? -size : size;
}

}
