// Direct3D's memory. Shader Model 6.0 has no pointers, so an address names a buffer in its high
// bits and a byte in its low 32, as `runtime/d3d12/memory.py` makes them.
module bound;

#ifdef D3D12
RWByteAddressBuffer boundBuffers[4096] : register(u0);

// `Alike` promises that all threads of a subgroup use one buffer, which is much faster.
public struct Word<let Alike : bool = true>
{
    uint buffer;
    uint byte;

    public __init(uint64_t start, int64_t offset = 0)
    {
        buffer = uint(start >> 40);
        byte = uint(start) + uint(offset) & ~3u;
    }

#define BUFFER boundBuffers[Alike ? buffer : NonUniformResourceIndex(buffer)]

    // This word and those that follow it.
    [__NoSideEffect] public T load<T>()
    {
        uint words[(sizeof(T) + 3) / 4];
        const int QUADS = sizeof(T) / 16;
        [ForceUnroll] for (int i = 0; i < QUADS; i++)
        {
            let quad = BUFFER.Load4(byte + 16 * i);
            [ForceUnroll] for (int lane = 0; lane < 4; lane++) words[4 * i + lane] = quad[lane];
        }
        [ForceUnroll] for (int i = 4 * QUADS; i < (sizeof(T) + 3) / 4; i++)
            words[i] = BUFFER.Load(byte + 4 * i);
        return reinterpret<T>(words);
    }

    public void store<T>(T value)
    {
        let w = reinterpret<uint[(sizeof(T) + 3) / 4]>(value);
        [ForceUnroll] for (int i = 0; i < sizeof(T) / 16 * 4; i += 4)
            BUFFER.Store4(byte + 4 * i, uint4(w[i], w[i + 1], w[i + 2], w[i + 3]));
        [ForceUnroll] for (int i = sizeof(T) / 16 * 4; i < sizeof(T) / 4; i++)
            BUFFER.Store(byte + 4 * i, w[i]);
    }

    // These return what the word held.
    public uint compareExchange(uint expected, uint desired)
    {
        uint held;
        BUFFER.InterlockedCompareExchange(byte, expected, desired, held);
        return held;
    }

    public uint add(uint term)
    {
        uint held;
        BUFFER.InterlockedAdd(byte, term, held);
        return held;
    }

    // Of a 64-bit integer. It is right once all additions have ended.
    public void addWithCarry(uint64_t term)
    {
        let carry = uint(add(uint(term)) > ~uint(term));
        BUFFER.InterlockedAdd(byte + 4, uint(term >> 32) + carry);
    }
}

// Stands for an array in shared memory, where not every device takes more than 32 bits at once.
// Each `Owner` has its own.
public struct SharedWords<Owner, T, let N : int>
{
    static const int WORDS = (sizeof(T) + 3) / 4;
    static groupshared uint memory[WORDS * N];

    public __init() {}

    public __subscript(uint slot) -> T
    {
        get
        {
            uint words[WORDS];
            [ForceUnroll] for (int i = 0; i < WORDS; i++) words[i] = memory[i * N + slot];
            return reinterpret<T>(words);
        }
        [nonmutating] set
        {
            let words = reinterpret<uint[WORDS]>(newValue);
            [ForceUnroll] for (int i = 0; i < WORDS; i++) memory[i * N + slot] = words[i];
        }
    }
}

// Stands for `*(T*)address`, for a T of any size.
public struct Pointee<T>
{
    uint64_t address;
    static const int PIECE = sizeof(T) % 4 == 0 ? 4 : sizeof(T) % 2 == 0 ? 2 : 1;
    static const uint MASK = ~0u >> 32 - 8 * PIECE;

    public __init(uint64_t address) { this.address = address; }

    uint shift(int byte) { return 8 * (uint(address) + byte & 3); }

    public property T value
    {
        [__NoSideEffect] get
        {
            if (PIECE == 4) return Word<false>(address).load<T>();
            uint words[(sizeof(T) + 3) / 4] = {};
            [ForceUnroll] for (int at = 0; at < sizeof(T); at += PIECE)
            {
                let piece = Word<false>(address, at).load<uint>() >> shift(at) & MASK;
                words[at / 4] |= piece << at % 4 * 8;
            }
            return reinterpret<T>(words);
        }
        [nonmutating] set
        {
            if (PIECE == 4) return Word<false>(address).store(newValue);
            let words = reinterpret<uint[(sizeof(T) + 3) / 4]>(newValue);
            [ForceUnroll] for (int at = 0; at < sizeof(T); at += PIECE)
                replace(at, words[at / 4] >> at % 4 * 8 & MASK);
        }
    }

    // Other threads may be writing the rest of the word.
    void replace(int byte, uint piece)
    {
        let word = Word<false>(address, byte);
        for (var seen = word.load<uint>();;)
        {
            let replaced = seen & ~(MASK << shift(byte)) | piece << shift(byte);
            let found = word.compareExchange(seen, replaced);
            if (found == seen) return;
            seen = found;
        }
    }
}
#endif
