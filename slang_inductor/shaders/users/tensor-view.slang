// Slang's TensorView, on every target. An access outside the view touches nothing.
implementing users;

#include "pointee.slang"

static const int MOST_DIMENSIONS = 5;

// A kernel whose faults nobody reads may say so. A store beside each load hampers the optimiser.
public extern static const bool REPORTS_FAULTS_ = true;

#ifdef ANALYSIS
// `functions/access.py` follows the address alone. The optimiser's time grows with every field.
public struct View_
{
    public uint64_t address;
    public uint64_t spare;

    public __init(uint64_t address, uint64_t spare, uint64_t words[7])
    {
        this.address = address;
        this.spare = spare;
    }

    uint unknown() { return WaveReadLaneFirst(uint(spare)); }
    property uint dimensions { get { return unknown(); } }
    property uint elementBytes { get { return unknown(); } }
    public property uint number { get { return 0; } }
    public property bool writable { get { return true; } }
    public uint size(uint i) { return unknown(); }
    public uint stride(uint i) { return unknown(); }

    bool find<let N : int>(uint index[N], uint size, bool writes, out uint64_t place)
    {
        place = address;
        [ForceUnroll] for (int i = 0; i < N; i++) place += index[i];
        return true;
    }
}
#else
#ifdef D3D12
// DXC keeps an array of structs whole, and in memory, if they hold arrays.
struct PerDimension
{
    uint4 first;
    uint last;

    __subscript(uint i) -> uint
    {
        get { return i == 0 ? first.x : i == 1 ? first.y : i == 2 ? first.z : i == 3 ? first.w : last; }
        set { if (i < 4) first[i] = newValue; else last = newValue; }
    }
}
#else
typealias PerDimension = uint[MOST_DIMENSIONS];
#endif

// `functions/views.py` packs the words that describe one.
public struct View_
{
    public uint64_t address;
    uint64_t bytes;
    // Its first word gets `number` after an access outside the view. The rest is never read back.
    public uint64_t spare;
    PerDimension sizes;
    PerDimension strides;  // In bytes.
    uint dimensions;
    uint elementBytes;
    public uint number;
    public bool writable;

    public __init(uint64_t address, uint64_t spare, uint64_t words[7])
    {
        this.address = address;
        this.spare = spare;
        bytes = words[0];
        [ForceUnroll] for (int i = 0; i < MOST_DIMENSIONS; i++)
        {
            sizes[i] = uint(words[1 + i]);
            strides[i] = uint(words[1 + i] >> 32);
        }
        dimensions = uint(words[6]) & 0xff;
        elementBytes = uint(words[6] >> 8) & 0xff;
        writable = (uint(words[6] >> 16) & 1) != 0;
        number = uint(words[6] >> 32);
    }

    bool find<let N : int>(uint index[N], uint size, bool writes, out uint64_t place)
    {
        var offset = 0ull;
        var inside = writable || !writes;
        [ForceUnroll] for (int i = 0; i < N; i++)
        {
            inside = inside && index[i] < sizes[i];
            offset += uint64_t(index[i]) * strides[i];
        }
        inside = inside && offset + size <= bytes;
        // A missing gradient is a view with no number, and using it is no fault.
        if (REPORTS_FAULTS_ && !inside && number != 0) POINTEE(uint, spare) = number;
        place = address + offset;
        return inside;
    }

    public uint size(uint i) { return sizes[i]; }
    public uint stride(uint i) { return strides[i]; }
}
#endif

// It has no elements, and using it is no fault.
public View_ absentView_(uint64_t spare) { return View_(spare, spare, { 0, 0, 0, 0, 0, 0, 0 }); }

uint[N] listed<let N : int>(vector<uint, N> index)
{
    uint list[N];
    [ForceUnroll] for (int i = 0; i < N; i++) list[i] = index[i];
    return list;
}

#define AT(N, ...) Array<uint, N>(__VA_ARGS__)

#define ACCESSORS(PARAMETERS, INDEX) \
    [__NoSideEffect] public T load(UNWRAP PARAMETERS) { return read(INDEX); } \
    public void store(UNWRAP PARAMETERS, T value) { write(INDEX, value); } \
    public __subscript(UNWRAP PARAMETERS) -> T \
    { \
        [ForceInline] [__NoSideEffect] get { return read(INDEX); } \
        [ForceInline] [nonmutating] set { write(INDEX, newValue); } \
    }
#define UNWRAP(...) __VA_ARGS__

public struct si_TensorView<T>
{
    View_ view;

    public __init(View_ view) { this.view = view; }

    [__readNone] public uint dims() { return view.dimensions; }
    [__readNone] public uint size(uint i) { return view.size(i); }
    [__readNone] public uint stride(uint i) { return view.stride(i); }

    // A bool takes one byte in a tensor, and four in SPIR-V.
    static uint elementSize() { return T is bool ? 1 : sizeof(T); }

    [__NoSideEffect] T read<let N : int>(uint index[N])
    {
        uint64_t place;
        if (!view.find(index, elementSize(), false, place)) return reinterpret<T>(0u);
        if (T is bool) return reinterpret<T>(POINTEE(uint8_t, place) != 0);
        return POINTEE(T, place);
    }

    void write<let N : int>(uint index[N], T value)
    {
        uint64_t place;
        if (!view.find(index, elementSize(), true, place)) return;
        if (T is bool) POINTEE(uint8_t, place) = uint8_t(reinterpret<bool>(value));
        else POINTEE(T, place) = value;
    }

    ACCESSORS((uint i), AT(1, i))
    ACCESSORS((uint i, uint j), AT(2, i, j))
    ACCESSORS((uint i, uint j, uint k), AT(3, i, j, k))
    ACCESSORS((uint i, uint j, uint k, uint l), AT(4, i, j, k, l))
    ACCESSORS((uint i, uint j, uint k, uint l, uint m), AT(5, i, j, k, l, m))
    ACCESSORS((uint2 index), listed(index))
    ACCESSORS((uint3 index), listed(index))
    ACCESSORS((uint4 index), listed(index))

    [__NoSideEffect]
    public T load<let N : int>(vector<uint, N> index) { return read(listed(index)); }
    public void store<let N : int>(vector<uint, N> index, T value) { write(listed(index), value); }

    [__NoSideEffect] public T* data_ptr() { return (T*)view.address; }
    [__NoSideEffect]
    public T* data_ptr_at(uint index) { return data_ptr_at(vector<uint, 1>(index)); }

    [__NoSideEffect] public T* data_ptr_at<let N : int>(vector<uint, N> index)
    {
        uint64_t place;
        let inside = view.find(listed(index), elementSize(), false, place);
        return (T*)(inside ? place : view.spare + 64);
    }
}

#define INTERLOCKED(name, How) \
    public void name<let N : int>(vector<uint, N> index, T value, out T old) \
    { \
        old = atomically<N, Update.How>(index, value); \
    } \
    public void name(uint index, T value, out T old) { name(vector<uint, 1>(index), value, old); }

public extension<T : __BuiltinArithmeticType> si_TensorView<T>
{
    internal T atomically<let N : int, let How : Update>(vector<uint, N> index, T value)
    {
        uint64_t place;
        let inside = view.find(listed(index), sizeof(T), true, place);
        return inside ? update<T, How>(place, value) : T(0);
    }

    INTERLOCKED(InterlockedAdd, Add)
    INTERLOCKED(InterlockedMin, Minimum)
    INTERLOCKED(InterlockedMax, Maximum)
    INTERLOCKED(InterlockedAnd, And)
    INTERLOCKED(InterlockedOr, Or)
    INTERLOCKED(InterlockedXor, Xor)
    INTERLOCKED(InterlockedExchange, Exchange)

    public void InterlockedCompareExchange<let N : int>(vector<uint, N> index, T expected, T value)
    {
        uint64_t place;
        if (view.find(listed(index), sizeof(T), true, place)) swapIf(place, expected, value);
    }

    public void InterlockedCompareExchange(uint index, T expected, T value)
    {
        InterlockedCompareExchange(vector<uint, 1>(index), expected, value);
    }
}
