// What Slang's CUDA output needs, given that our shader library reaches CUDA through intrinsics.

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long longlong;
typedef unsigned long long ulonglong;

template <typename T, size_t N>
struct FixedArray {
    T elements[N];
    __device__ const T& operator[](int i) const { return elements[i]; }
    __device__ T& operator[](int i) { return elements[i]; }
};

template <typename To, typename From>
__device__ __forceinline__ To slang_bit_cast(From value) {
    To result;
    memcpy(&result, &value, sizeof(To));
    return result;
}

#define U32_asfloat __uint_as_float
#define I32_asfloat __int_as_float
#define F32_asuint __float_as_uint
#define F32_asint __float_as_int
#define SLANG_INFINITY __int_as_float(0x7f800000)
