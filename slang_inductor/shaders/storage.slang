// How generated kernels reach global memory. Indices count elements. Users' views have pointers of
// their own, in users/tensor-view.slang.
//
// A graphics device defines WORD_STORAGE if it cannot address less than 4 bytes, and
// FLOAT32_ATOMICS if it can add floats atomically.
module storage;

import elements;
#ifdef D3D12
import bound;
#endif

// N neighbouring elements, still packed: 16-bit floats take half the registers this way.
public struct Packet<E : IElement, let N : int>
{
    internal static const int WORDS = (N * E.BYTES + 3) / 4;
    internal uint words[WORDS];

    public __subscript(int lane) -> E.Value
    {
        [ForceInline]
        get
        {
            let word = lane * E.BYTES / 4;
            if (E.BYTES == 8) return E.decode(words[word] | uint64_t(words[word + 1]) << 32);
            return E.decode(words[word] >> lane * E.BYTES % 4 * 8);
        }
    }

    [ForceInline] public uint word(int at) { return words[at]; }

    // Of a packet of at most 16 bytes. The lanes from `live` on are zero.
    public uint4 bits(int live = N)
    {
        var quad = uint4(0);
        [unroll] for (int i = 0; i < WORDS; i++) quad[i] = words[i];
        if (live >= N) return quad;
        [unroll] for (int i = 0; i < WORDS; i++)
        {
            let bytes = live * E.BYTES - 4 * i;
            quad[i] = bytes <= 0 ? 0 : bytes >= 4 ? quad[i] : quad[i] & (1u << 8 * bytes) - 1;
        }
        return quad;
    }
}

public Packet<E, N> pack<E : IElement, let N : int>(E.Value values[N])
{
    Packet<E, N> packet;
    [unroll] for (int i = 0; i < Packet<E, N>.WORDS; i++)
    {
        let at = 4 * i / E.BYTES;
        if (E.BYTES >= 4 || N == 1)
            packet.words[i] = uint(E.encode(values[at]) >> 4 * i % E.BYTES * 8);
        else
            packet.words[i] = E.encodePair(values[at], values[at + 1]);
        if (E.BYTES == 1 && N > 2)
            packet.words[i] |= E.encodePair(values[at + 2], values[at + 3]) << 16;
    }
    return packet;
}

T* displace<T>(uint* start, int64_t bytes)
{
    __target_switch
    {
    case spirv: return (T*)(uint64_t(start) + uint64_t(bytes));
    default: __intrinsic_asm "($TR)((char*)$0 + $1)";
    }
}

T readConstant<T>(T* address) { __intrinsic_asm "__ldg($0)"; }

T readVolatile<T>(T* address) { __intrinsic_asm "(*(volatile $TR*)$0)"; }
void writeVolatile<T>(T* address, T value) { __intrinsic_asm "(*(volatile $T1*)$0 = $1)"; }

// Returns what the memory held. The exchange happened if that is `expected`.
T compareExchange<T>(T* address, T expected, T desired)
{
    __target_switch
    {
    case cuda: __intrinsic_asm "atomicCAS($0, $1, $2)";
    case cpp: __intrinsic_asm "__sync_val_compare_and_swap($0, $1, $2)";
    case spirv:
        let device = 1u;
        let relaxed = 0u;
        if (sizeof(T) == 8) spirv_asm { OpCapability Int64Atomics; };
        return spirv_asm {
            result:$$T = OpAtomicCompareExchange $address $device $relaxed $relaxed
                $desired $expected
        };
    }
}

#ifdef D3D12
#define WORD_AT Word<>
#define HELD_AT(word) word.load<uint>()
uint compareExchange(Word<> word, uint expected, uint desired)
{
    return word.compareExchange(expected, desired);
}
#else
#define WORD_AT displace<uint>
#define HELD_AT(word) *word
#endif

void cudaPrefetch(uint* address) { __intrinsic_asm "prefetch_line($0)"; }

void cudaCopy(uint4* place, uint* address, int bytes) { __intrinsic_asm "copy_quad($0, $1, $2)"; }

void cudaAtomicAdd<T>(uint* address, T value) { __intrinsic_asm "atomic_add($0, $1)"; }

void cudaAtomicAdd4<T>(uint* address, T a, T b, T c, T d)
{
    __intrinsic_asm "atomicAdd((float4*)$0, make_float4($1, $2, $3, $4))";
}

// `Constant` promises that nothing writes the memory while the kernel runs, which frees the
// compiler to move its loads.
public struct Buffer<E : IElement, let Constant : bool>
{
#ifdef D3D12
    uint64_t start;

    T read<T, let Alignment : int>(int64_t byte) { return Word<>(start, byte).load<T>(); }
    void write<T, let Alignment : int>(int64_t byte, T value) { Word<>(start, byte).store(value); }
#else
    uint* start;

    T read<T, let Alignment : int>(int64_t byte)
    {
        let address = displace<T>(start, byte);
        __target_switch
        {
        case cuda: return Constant ? readConstant(address) : *address;
        case spirv: return loadAligned<Alignment>(address);
        default: return *address;
        }
    }

    void write<T, let Alignment : int>(int64_t byte, T value)
    {
        let address = displace<T>(start, byte);
        __target_switch
        {
        case spirv: storeAligned<Alignment>(address, value);
        default: *address = value;
        }
    }
#endif

    // How many bytes into its 4-byte word a byte lies.
    int skew(int64_t byte) { return int((uint(uint64_t(start)) + uint(byte)) & 3); }

    // Of 1, 2 or 4 bytes. Bits beyond them are arbitrary.
    uint readSmall<let Bytes : int>(int64_t byte)
    {
        if (Bytes >= 4) return read<uint, 4>(byte);
#ifdef WORD_STORAGE
        return read<uint, 4>(byte - skew(byte)) >> 8 * skew(byte);
#else
        return Bytes == 1 ? uint(read<uint8_t, 1>(byte)) : uint(read<uint16_t, 2>(byte));
#endif
    }

    void writeSmall<let Bytes : int>(int64_t byte, uint bits)
    {
        if (Bytes >= 4) write<uint, 4>(byte, bits);
#ifdef WORD_STORAGE
        else updateSmall<Bytes, false>(byte, bits);
#else
        else if (Bytes == 1) write<uint8_t, 1>(byte, uint8_t(bits));
        else write<uint16_t, 2>(byte, uint16_t(bits));
#endif
    }

    // Atomically replaces part of a word, or adds an element to it.
    void updateSmall<let Bytes : int, let Add : bool>(int64_t byte, uint bits)
    {
        let address = WORD_AT(start, byte - skew(byte));
        let shift = 8 * skew(byte);
        let others = ~(~0u >> (4 - Bytes) % 4 * 8 << shift);
        for (var seen = HELD_AT(address);;)
        {
            let part = Add ? uint(E.encode(E.add(E.decode(seen >> shift), E.decode(bits)))) : bits;
            let found = compareExchange(address, seen, seen & others | part << shift);
            if (found == seen) break;
            seen = found;
        }
    }

    public E.Value load(int64_t index, bool mask = true)
    {
        let byte = index * E.BYTES;
        if (!mask) return E.decode(0);
        return E.decode(E.BYTES == 8 ? read<uint64_t, 8>(byte) : readSmall<E.BYTES>(byte));
    }

    // Puts an element of at most 4 bytes, still encoded, into an empty lane.
    public void loadInto(inout uint4 bits, int lane, int64_t index, bool mask = true)
    {
        if (!mask) return;
        let element = readSmall<E.BYTES>(index * E.BYTES) & ~0u >> (4 - E.BYTES) * 8;
        bits[lane * E.BYTES / 4] |= element << lane * E.BYTES % 4 * 8;
    }

    public void store(int64_t index, E.Value value)
    {
        if (E.BYTES == 8) write<uint64_t, 8>(index * E.BYTES, E.encode(value));
        else writeSmall<E.BYTES>(index * E.BYTES, uint(E.encode(value)));
    }

    // For an element that no other thread touches.
    public void add(int64_t index, E.Value value) { store(index, E.add(load(index), value)); }

    // For a byte at a scattered place, which a GPU takes far longer to write than to read.
    public void storeIfNew(int64_t index, E.Value value)
    {
        if ((readSmall<1>(index) & 0xff) != uint(E.encode(value))) store(index, value);
    }

    // The address is a multiple of the packet's size, or of 16 if the packet is larger.
    public Packet<E, N> loadWide<let N : int>(int64_t index, bool mask = true)
    {
        Packet<E, N> packet;
        [unroll] for (int i = 0; i < Packet<E, N>.WORDS; i++) packet.words[i] = 0;
        let byte = index * E.BYTES;
        if (!mask) return packet;
        [unroll] for (int i = 0; i < Packet<E, N>.WORDS; i += 4)
        {
            if (N * E.BYTES >= 16)
            {
                let words = read<uint4, 16>(byte + 4 * i);
                packet.words[i] = words.x;
                packet.words[i + 1] = words.y;
                packet.words[i + 2] = words.z;
                packet.words[i + 3] = words.w;
            }
            else if (N * E.BYTES == 8)
            {
                let words = read<uint2, 8>(byte);
                packet.words[i] = words.x;
                packet.words[i + 1] = words.y;
            }
            else
                packet.words[i] = readSmall<N * E.BYTES>(byte);
        }
        return packet;
    }

    // The bits of N elements, whose address is only a multiple of a Piece's size. Those from `live`
    // on are zero.
    public uint4 loadInPieces<let N : int, let Piece : int>(int64_t index, int live)
    {
        const int WORDS = Packet<E, Piece>.WORDS;
        var quad = uint4(0);
        [unroll] for (int i = 0; i < N / Piece; i++)
        {
            let bits = loadWide<Piece>(index + i * Piece, i * Piece < live).bits(live - i * Piece);
            [unroll] for (int word = 0; word < WORDS; word++) quad[i * WORDS + word] = bits[word];
        }
        return quad;
    }

    public void storeWide<let N : int>(int64_t index, E.Value values[N])
    {
        let w = pack<E, N>(values).words;
        let byte = index * E.BYTES;
        [unroll] for (int i = 0; i < Packet<E, N>.WORDS; i += 4)
        {
            if (N * E.BYTES >= 16)
                write<uint4, 16>(byte + 4 * i, uint4(w[i], w[i + 1], w[i + 2], w[i + 3]));
            else if (N * E.BYTES == 8)
                write<uint2, 8>(byte, uint2(w[i], w[i + 1]));
            else
                writeSmall<N * E.BYTES>(byte, w[i]);
        }
    }

#ifdef D3D12
    // Lowering leaves sums of doubles to ATen, since there is no exchange of 64 bits.
    public void atomicAdd(int64_t index, E.Value value)
    {
        static_assert(!(E is Float64), "Direct3D cannot add doubles atomically.");
        if (E.BYTES == 8) Word<>(start, 8 * index).addWithCarry(E.encode(value));
        else updateSmall<E.BYTES, true>(index * E.BYTES, uint(E.encode(value)));
    }
#else
    // Starts to copy 16 bytes to CUDA's shared memory. The elements from `live` on become zero.
    public void copyWide(uint4* place, int64_t index, int live)
    {
        cudaCopy(place, displace<uint>(start, live > 0 ? index * E.BYTES : 0), live * E.BYTES);
    }

    // Brings an element's line into the cache that all processors share. It changes no result.
    public void prefetch(int64_t index) { cudaPrefetch(displace<uint>(start, index * E.BYTES)); }

    // For 8-byte words that another group writes, or reads, while the kernel runs.
    public uint64_t loadCoherent(int64_t index)
    {
        let address = displace<uint64_t>(start, 8 * index);
        __target_switch
        {
        case spirv: return compareExchange(address, 0ull, 0ull);
        default: return readVolatile(address);
        }
    }

    public void storeCoherent(int64_t index, uint64_t word)
    {
        let address = displace<uint64_t>(start, 8 * index);
        __target_switch
        {
        case spirv: compareExchange(address, loadCoherent(index), word);
        default: writeVolatile(address, word);
        }
    }

    // Only for floats on CUDA, where N is a multiple of four.
    public void atomicAddWide<let N : int>(int64_t index, E.Value values[N])
    {
        [unroll] for (int i = 0; i < N; i += 4)
        {
            let address = displace<uint>(start, (index + i) * E.BYTES);
            cudaAtomicAdd4(address, values[i], values[i + 1], values[i + 2], values[i + 3]);
        }
    }

    public void atomicAdd(int64_t index, E.Value value)
    {
        let byte = index * E.BYTES;
#if defined(CUDA)
        if (E.BYTES >= 4) return cudaAtomicAdd(displace<uint>(start, byte), value);
#elif defined(FLOAT32_ATOMICS)
        if (E is Float32)
        {
            displace<Atomic<float>>(start, byte)->add(asfloat(uint(E.encode(value))));
            return;
        }
#endif
        if (E.BYTES <= 4) return updateSmall<E.BYTES, true>(byte, uint(E.encode(value)));
        let address = displace<uint64_t>(start, byte);
        for (var seen = *address;;)
        {
            let found = compareExchange(address, seen, E.encode(E.add(E.decode(seen), value)));
            if (found == seen) break;
            seen = found;
        }
    }
#endif
}

public typealias Input<E : IElement> = Buffer<E, true>;
// An input whose loads stay where they are written. Moved past a barrier, they would start late.
public typealias Stream<E : IElement> = Buffer<E, false>;
public typealias Output<E : IElement> = Buffer<E, false>;
