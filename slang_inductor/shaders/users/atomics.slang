// Atomic updates of numbers of 2, 4 or 8 bytes. Each returns what the memory held.
implementing users;

#include "pointee.slang"

W compareExchange<W>(uint64_t address, W expected, W desired)
{
#ifdef D3D12
    static_assert(sizeof(W) == 4, "Direct3D has no 64-bit atomics. Use 32-bit numbers there.");
    let held = Word<false>(address).compareExchange(reinterpret<uint>(expected), reinterpret<uint>(desired));
    return reinterpret<W>(held);
#else
    __target_switch
    {
    case cuda: __intrinsic_asm "atomicCAS(($TR*)$0, $1, $2)";
    case cpp: __intrinsic_asm "__sync_val_compare_and_swap(($TR*)$0, $1, $2)";
    case spirv:
        let place = (W*)address;
        let device = 1u;
        let relaxed = 0u;
        if (sizeof(W) == 8) spirv_asm { OpCapability Int64Atomics; };
        return spirv_asm {
            result:$$W = OpAtomicCompareExchange $place $device $relaxed $relaxed $desired $expected
        };
    }
#endif
}

T swapAs<W, T>(uint64_t address, T expected, T desired)
{
    let held = compareExchange(address, reinterpret<W>(expected), reinterpret<W>(desired));
    return reinterpret<T>(held);
}

// Replaces the number if its bits are `expected`'s.
T swapIf<T>(uint64_t address, T expected, T desired)
{
    if (sizeof(T) == 8) return swapAs<uint64_t, T>(address, expected, desired);
    if (sizeof(T) == 4) return swapAs<uint, T>(address, expected, desired);
    let word = address & ~3ull;
    let shift = 8 * uint(address & 3);
    let mask = (1u << 8 * sizeof(T) % 32) - 1 << shift;
    for (var seen = POINTEE(uint, word);;)
    {
        let held = reinterpret<T>(seen >> shift);
        if (!sameBits(held, expected)) return held;
        let replaced = seen & ~mask | reinterpret<uint>(desired) << shift & mask;
        let found = compareExchange(word, seen, replaced);
        if (found == seen) return held;
        seen = found;
    }
}

bool sameBits<T>(T a, T b) { return reinterpret<uint64_t>(a) == reinterpret<uint64_t>(b); }

enum Update { Add, Minimum, Maximum, And, Or, Xor, Exchange }

T updated<T : __BuiltinArithmeticType, let How : Update>(T held, T operand)
{
    let a = reinterpret<uint64_t>(held);
    let b = reinterpret<uint64_t>(operand);
    switch (How)
    {
    case Update.Add: return held + operand;
    case Update.Minimum: return operand < held ? operand : held;
    case Update.Maximum: return operand > held ? operand : held;
    case Update.And: return reinterpret<T>(a & b);
    case Update.Or: return reinterpret<T>(a | b);
    case Update.Xor: return reinterpret<T>(a ^ b);
    default: return operand;
    }
}

T cudaAdd<T>(uint64_t address, T operand) { __intrinsic_asm "atomicAdd(($TR*)$0, $1)"; }
uint cudaExchange(uint64_t address, uint operand) { __intrinsic_asm "atomicExch((uint*)$0, $1)"; }

T update<T : __BuiltinArithmeticType, let How : Update>(uint64_t address, T operand)
{
#if defined(CUDA)
    if (How == Update.Add && (T is float || T is double || T is int || T is uint))
        return cudaAdd(address, operand);
    if (How == Update.Exchange && sizeof(T) == 4)
        return reinterpret<T>(cudaExchange(address, reinterpret<uint>(operand)));
#elif defined(D3D12)
    if (How == Update.Add && (T is int || T is uint))
        return reinterpret<T>(Word<false>(address).add(reinterpret<uint>(operand)));
#elif defined(VULKAN)
    if (How == Update.Add && (T is int || T is uint))
        return reinterpret<T>(((Atomic<uint>*)address)->add(reinterpret<uint>(operand)));
#ifdef FLOAT32_ATOMICS
    if (How == Update.Add && T is float)
        return reinterpret<T>(((Atomic<float>*)address)->add(reinterpret<float>(operand)));
#endif
#endif
    for (var seen = POINTEE(T, address);;)
    {
        let found = swapIf(address, seen, updated<T, How>(seen, operand));
        if (sameBits(found, seen)) return seen;
        seen = found;
    }
}

// Slang has no atomics for C++, and a tiled kernel counts in its group's memory with them. These
// take the place of its own, since they are nearer in scope.
#ifdef CPU
#define NUMBER __BuiltinArithmeticType

uint64_t addressOf<T>(__ref T place) { __intrinsic_asm "uint64_t($0)"; }

#define INTERLOCKED(name, How) \
    [ForceInline] [OverloadRank(1)] public void name<T : NUMBER>(__ref T place, T operand, out T old) \
    { \
        old = update<T, Update.How>(addressOf(place), operand); \
    } \
    [ForceInline] [OverloadRank(1)] public void name<T : NUMBER>(__ref T place, T operand) \
    { \
        update<T, Update.How>(addressOf(place), operand); \
    } \
    [ForceInline] [OverloadRank(1)] public void name(__ref uint place, int operand) \
    { \
        update<uint, Update.How>(addressOf(place), operand); \
    }

INTERLOCKED(InterlockedAdd, Add)
INTERLOCKED(InterlockedMin, Minimum)
INTERLOCKED(InterlockedMax, Maximum)
INTERLOCKED(InterlockedAnd, And)
INTERLOCKED(InterlockedOr, Or)
INTERLOCKED(InterlockedXor, Xor)
INTERLOCKED(InterlockedExchange, Exchange)

#define METHOD(name, How, operand) \
    [__ref] public T name(T value) { return update<T, Update.How>(addressOf(held), operand); }

public struct Atomic<T : NUMBER>
{
    T held;

    METHOD(add, Add, value)
    METHOD(sub, Add, T(0) - value)
    METHOD(min, Minimum, value)
    METHOD(max, Maximum, value)
    METHOD(and, And, value)
    METHOD(or, Or, value)
    METHOD(xor, Xor, value)
    METHOD(exchange, Exchange, value)
    [__ref] public T load() { return add(T(0)); }
    [__ref] public void store(T value) { exchange(value); }
    [__ref] public T increment() { return add(T(1)); }
    [__ref] public T decrement() { return sub(T(1)); }
    [__ref] public T compareExchange(T expected, T value)
    {
        return swapIf(addressOf(held), expected, value);
    }

    // For an assignment.
    __implicit_conversion(300) public __init<U : NUMBER>(U value) { held = __arithmetic_cast<T>(value); }
}

__postfix [ForceInline] public T operator++<T : NUMBER>(__ref Atomic<T> x) { return x.increment(); }
__prefix [ForceInline] public T operator++<T : NUMBER>(__ref Atomic<T> x) { return x.increment() + T(1); }
[ForceInline] public T operator+=<T : NUMBER>(__ref Atomic<T> x, T by) { return x.add(by) + by; }
#endif
