// Structured and byte-address buffers, over contiguous tensors.
implementing users_resources;

#define STRUCTURED \
    Elements_<T, 1> elements_; \
    public __init(Elements_<T, 1> elements) { elements_ = elements; } \
    public __init(View_ view) { elements_ = Elements_<T, 1>(view); } \
    [__NoSideEffect] public T Load(int index) { return elements_.read({ index }); } \
    [__readNone] public uint getCount() { return elements_.sizes[0]; } \
    public void GetDimensions(out uint count, out uint stride) \
    { \
        count = elements_.sizes[0]; \
        stride = elements_.strides[0]; \
    } \
    public Elements_<uint8_t, 1> bytes_() { return elements_.row<uint8_t>(1); }

public interface IBytes_ { Elements_<uint8_t, 1> bytes_(); }
public interface IWritableBytes_ : IBytes_ {}

public struct si_StructuredBuffer<T> : IBytes_
{
    STRUCTURED
    public __subscript(int index) -> T { [__NoSideEffect] get { return Load(index); } }
}

public struct si_RWStructuredBuffer<T> : IWritableBytes_
{
    STRUCTURED
    public __subscript(int index) -> T
    {
        [__NoSideEffect] get { return Load(index); }
        [nonmutating] set { elements_.write({ index }, newValue); }
    }
}

// The address of a T at this offset, or 0 unless all of it is inside and it is aligned.
uint64_t placeIn<T>(Elements_<uint8_t, 1> bytes, uint offset, bool writes)
{
    let alignment = sizeof(T) % 4 == 0 ? 4 : sizeof(T) % 2 == 0 ? 2 : 1;
    let last = uint64_t(offset) + sizeof(T) - 1;
    let isLegal = last >> 32 == 0 && (bytes.address + offset) % alignment == 0;
    let end = bytes.place({ isLegal ? int(last) : -1 }, writes);
    return end == 0 ? 0 : end - (sizeof(T) - 1);
}

[__NoSideEffect] T readBytes<T>(Elements_<uint8_t, 1> bytes, uint offset)
{
    let place = placeIn<T>(bytes, offset, false);
    if (place == 0) return zero<T>();
    if (sizeof(T) % 4 == 0) return loadedAs<uint, T>(place);
    return loadedFrom<T>(place);
}

void writeBytes<T>(Elements_<uint8_t, 1> bytes, uint offset, T value)
{
    let place = placeIn<T>(bytes, offset, true);
    if (place == 0) return;
    if (sizeof(T) % 4 == 0) storeAs<uint, T>(place, value);
    else storeAt(place, value);
}

void addToBytes<T>(Elements_<uint8_t, 1> bytes, uint offset, T value)
{
    addTo(placeIn<T>(bytes, offset, true), value);
}

#define BYTE_ADDRESS \
    Elements_<uint8_t, 1> elements_; \
    public __init(View_ view) { elements_ = Elements_<uint8_t, 1>(view); } \
    public Elements_<uint8_t, 1> bytes_() { return elements_; } \
    public void GetDimensions(out uint count) { count = elements_.sizes[0]; } \
    [__NoSideEffect] public T Load<T>(uint offset) { return readBytes<T>(elements_, offset); } \
    [__NoSideEffect] public uint Load(uint offset) { return Load<uint>(offset); } \
    [__NoSideEffect] public uint2 Load2(uint offset) { return Load<uint2>(offset); } \
    [__NoSideEffect] public uint3 Load3(uint offset) { return Load<uint3>(offset); } \
    [__NoSideEffect] public uint4 Load4(uint offset) { return Load<uint4>(offset); }

public struct si_ByteAddressBuffer : IBytes_ { BYTE_ADDRESS }

public struct si_RWByteAddressBuffer : IWritableBytes_
{
    BYTE_ADDRESS

    public void Store<T>(uint offset, T value) { writeBytes(elements_, offset, value); }
    public void Store2(uint offset, uint2 value) { Store(offset, value); }
    public void Store3(uint offset, uint3 value) { Store(offset, value); }
    public void Store4(uint offset, uint4 value) { Store(offset, value); }

    public void InterlockedAdd(uint offset, uint value) { addToBytes(elements_, offset, value); }
    public void InterlockedAddF32(uint offset, float value) { addToBytes(elements_, offset, value); }
}
