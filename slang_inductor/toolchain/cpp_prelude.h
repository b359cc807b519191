// What Slang's C++ output needs, given that our shader library reaches libm through intrinsics.

#ifdef AFTER_SLANGS_PRELUDE  // Users' code needs all of that one.
#undef SLANG_PRELUDE_EXPORT
#define SLANG_PRELUDE_EXPORT static
// Slang emits these, and its prelude has them only for floats.
#define F64_asinh __builtin_asinh
#define F64_acosh __builtin_acosh
#define F64_atanh __builtin_atanh
#else
#include <stddef.h>
#include <stdint.h>

#define SLANG_PRELUDE_EXPORT static
#define SLANG_UNROLL
#define SLANG_INFINITY __builtin_inff()

template <typename T, size_t N>
struct FixedArray {
    T elements[N];
    const T& operator[](ptrdiff_t i) const { return elements[i]; }
    T& operator[](ptrdiff_t i) { return elements[i]; }
};

template <typename T, int N>
struct Vector;
template <typename T>
struct Vector<T, 2> {
    T x, y;
};
template <typename T>
struct Vector<T, 3> {
    T x, y, z;
};
template <typename T>
struct Vector<T, 4> {
    T x, y, z, w;
};

template <typename To, typename From>
static inline To slang_bit_cast(From value) {
    To result;
    __builtin_memcpy(&result, &value, sizeof(To));
    return result;
}

#define U32_asfloat slang_bit_cast<float, uint32_t>
#define I32_asfloat slang_bit_cast<float, int32_t>
#define F32_asuint slang_bit_cast<uint32_t, float>
#define F32_asint slang_bit_cast<int32_t, float>

struct ComputeThreadVaryingInput {
    Vector<uint32_t, 3> groupID, groupThreadID;
};

struct ComputeVaryingInput {
    Vector<uint32_t, 3> startGroupID, endGroupID;
};
#endif

// Slang gives the functions of an imported module external linkage. A shared library's symbols can
// be interposed by default, so the compiler would neither inline them nor vectorise their loops.
#pragma GCC visibility push(protected)
