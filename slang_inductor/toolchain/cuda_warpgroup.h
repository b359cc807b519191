// Hopper's products by four warps, which read their operands from shared memory while the warps
// go on. `shaders/tiles/warp.slang` lays those out.

#define PLACES_1 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PLACES_2 PLACES_1 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PLACES_4 PLACES_2 \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PLACES_8 PLACES_4 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_1(s) \
    "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]), "+f"(s[4]), "+f"(s[5]), "+f"(s[6]), "+f"(s[7])
#define SUMS_2(s) SUMS_1(s), SUMS_1((s + 8))
#define SUMS_4(s) SUMS_2(s), SUMS_2((s + 16))
#define SUMS_8(s) SUMS_4(s), SUMS_4((s + 32))

#define MULTIPLY(count, columns, type, operands, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
        " {" PLACES_##count "}, " operands ";" : SUMS_##count(sums) : __VA_ARGS__)
#define IN_EITHER_TYPE(count, columns, ...) \
    if (is_bfloat) MULTIPLY(count, columns, "bf16", __VA_ARGS__); \
    else MULTIPLY(count, columns, "f16", __VA_ARGS__)

// One instruction for so many fragments. If `a` is in shared memory, the lines of both operands run
// along the sum. If it is in registers, those of `b` run across.
template <int Count> struct Abreast;
#define ABREAST(count, columns, in_shared, in_registers) \
    template <> struct Abreast<count> { \
        static __device__ __forceinline__ void add(bool is_bfloat, float* sums, ulonglong a, ulonglong b) { \
            IN_EITHER_TYPE(count, columns, in_shared ", 1, 1, 1, 0, 0", "l"(a), "l"(b)); \
        } \
        static __device__ __forceinline__ void add(bool is_bfloat, float* sums, uint4 a, ulonglong b) { \
            IN_EITHER_TYPE(count, columns, in_registers ", 1, 1, 1, 1", \
                "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)); \
        } \
    };
ABREAST(1, 16, "%8, %9", "{%8, %9, %10, %11}, %12")
ABREAST(2, 32, "%16, %17", "{%16, %17, %18, %19}, %20")
ABREAST(4, 64, "%32, %33", "{%32, %33, %34, %35}, %36")
ABREAST(8, 128, "%64, %65", "{%64, %65, %66, %67}, %68")

// `stride` is how many quads lie between two fragments of `b`.
template <typename Sum, size_t Count, typename Left>
__device__ __forceinline__ void warpgroup_multiply(
    bool is_bfloat, FixedArray<Sum, Count>* sums, Left a, ulonglong b, int stride) {
    constexpr int NOW = Count >= 8 ? 8 : Count >= 4 ? 4 : Count >= 2 ? 2 : 1;
    Abreast<NOW>::add(is_bfloat, (float*)sums, a, b);
    if constexpr (Count > NOW) {
        auto rest = (FixedArray<Sum, Count - NOW>*)((Sum*)sums + NOW);
        warpgroup_multiply(is_bfloat, rest, a, b + NOW * stride, stride);
    }
}

// The compiler knows nothing of what is in flight, so these keep its uses of registers in place.
template <typename T>
__device__ __forceinline__ void pin_sums(T* sums) {
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; i++) asm volatile("" : "+f"(((float*)sums)[i]));
}

template <typename Sums, typename Lefts>
__device__ __forceinline__ void warpgroup_begin(Sums* sums, Lefts* lefts) {
    pin_sums(sums);
#pragma unroll
    for (int i = 0; i < sizeof(Lefts) / 4; i++) asm volatile("" : "+r"(((uint*)lefts)[i]));
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <typename Sums>
__device__ __forceinline__ void warpgroup_begin(Sums* sums) {
    pin_sums(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void warpgroup_end() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <typename Sums>
__device__ __forceinline__ void warpgroup_await(Sums* sums, bool but_last) {
    if (but_last) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    else asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin_sums(sums);
}

// The products read shared memory by a path of their own, which a barrier alone does not order.
__device__ __forceinline__ void warpgroup_publish() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
