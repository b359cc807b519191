// What Slang's CUDA output needs, given that our shader library reaches CUDA through intrinsics.

#ifndef AFTER_SLANGS_PRELUDE  // Users' code needs all of that one.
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
#define F32_abs fabsf
#define F32_max fmaxf
#define F32_fma fmaf
#define F32_log2 log2f
#define I32_min min
#define U32_min min
#define SLANG_INFINITY __int_as_float(0x7f800000)
#define _slang_vector_get_element_ptr(vector, at) (&(vector)->x + (at))
#define _slang_vector_get_element(vector, at) (&(vector).x)[at]

__device__ __forceinline__ int4 make_int4(int x) { return make_int4(x, x, x, x); }
__device__ __forceinline__ uint4 make_uint4(uint x) { return make_uint4(x, x, x, x); }
__device__ __forceinline__ float4 make_float4(float x) { return make_float4(x, x, x, x); }
__device__ __forceinline__ int2 make_int2(int x) { return make_int2(x, x); }
__device__ __forceinline__ int2 operator*(int2 a, int2 b) { return {a.x * b.x, a.y * b.y}; }

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Only attention's weights use it, and those too small to be normal add nothing.
__device__ __forceinline__ float F32_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#endif

// From Hopper on, CUDA 13.0's assembler loses a sign in min(min(-a, -b), -c). It cannot see this one.
template <typename T>
__device__ __forceinline__ T negate_integer(T value) {
    if (sizeof(T) != 4) return T(0ull - (unsigned long long)value);
    int negated;
    asm("{.reg .b32 t; add.s32 t, %1, -1; not.b32 %0, t;}" : "=r"(negated) : "r"(int(value)));
    return T(negated);
}

// Written in C++, it takes twice the instructions.
__device__ __forceinline__ uint agreeing_lanes(uint word, uint bit) {
    uint lanes;
    asm volatile("{.reg .pred p; and.b32 %0, %1, %2; setp.ne.u32 p, %0, 0;"
                 "vote.ballot.sync.b32 %0, p, 0xffffffff; @!p not.b32 %0, %0;}"
                 : "=r"(lanes) : "r"(word), "r"(bit));
    return lanes;
}

// CUDA's headers for the 16-bit floats would take longer to compile than the kernel.
__device__ __forceinline__ uint pack_bfloat16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    auto round = [](float x) {
        uint bits = __float_as_uint(x);
        return x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
#endif
}

__device__ __forceinline__ uint pack_float16(float low, float high) {
    uint bits;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
#else
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(bits) : "f"(low), "f"(high));
#endif
    return bits;
}

__device__ __forceinline__ float unpack_float16(ushort bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

template <typename T>
__device__ __forceinline__ void atomic_add(uint* address, T value) {
    atomicAdd((T*)address, value);
}

__device__ __forceinline__ void atomic_add(uint* address, longlong value) {
    atomicAdd((ulonglong*)address, ulonglong(value));
}

#if __CUDA_ARCH__ < 600  // Maxwell has no such instruction.
__device__ __forceinline__ void atomic_add(uint* address, double value) {
    ulonglong* word = (ulonglong*)address;
    for (ulonglong seen = *word, expected = ~seen; seen != expected;) {
        expected = seen;
        seen = atomicCAS(word, seen, __double_as_longlong(__longlong_as_double(seen) + value));
    }
}
#endif

__device__ __forceinline__ void fail_assertion(const char* message) {
    __assertfail(message, "a compiled graph", 0, "", 1);
}

__device__ __forceinline__ void fail_check(bool is_index_error) {
    assert(!is_index_error && "index out of bounds");
    assert(false && "a check in the compiled graph failed");
}

__device__ __forceinline__ uint mask_and_flip(uint word, uint mask, uint bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
}

__device__ __forceinline__ void prefetch_line(uint* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void let_next_start() {
    asm volatile("griddepcontrol.launch_dependents;");
}

__device__ __forceinline__ void await_earlier() {
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

extern __shared__ __align__(1024) uint4 tile_memory[];

__device__ __forceinline__ void copy_quad(uint4* place, uint* address, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
        :: "r"(uint(__cvta_generic_to_shared(place))), "l"(address), "r"(bytes) : "memory");
}

__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ __forceinline__ uint4 load_matrices(uint4* line, bool transposes) {
    uint4 found;
    uint address = uint(__cvta_generic_to_shared(line));
#define LOAD_MATRICES(how) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
        : "=r"(found.x), "=r"(found.y), "=r"(found.z), "=r"(found.w) : "r"(address) : "memory")
    if (transposes) LOAD_MATRICES(".trans");
    else LOAD_MATRICES("");
    return found;
}

__device__ __forceinline__ float4 multiply_matrices(
    bool is_bfloat, uint4 a, uint b0, uint b1, float4 sums) {
#define MULTIPLY_MATRICES(type) \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w) \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if (is_bfloat) MULTIPLY_MATRICES("bf16");
    else MULTIPLY_MATRICES("f16");
    return sums;
}

// The same place in the shared memory of another group of the cluster.
template <typename T>
__device__ __forceinline__ T* in_group(T* place, int group) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(group));
    return place;
}

__device__ __forceinline__ void cluster_barrier(bool publishes) {
    if (publishes) asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
    else asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
}
