// Counter-based random numbers: Philox 4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
//
// A draw depends only on its seed and position, so every schedule and target gives the same one.
module random;

import math;

struct Block
{
    uint a, b, c, d;
}

Block philox(int64_t seed, int64_t counter)
{
    Block x = { uint(counter), uint(counter >> 32), 0, 0 };
    var keyLow = uint(seed);
    var keyHigh = uint(seed >> 32);
    [unroll] for (int round = 0; round < 10; round++)
    {
        let first = uint64_t(x.a) * 0xD2511F53u;
        let second = uint64_t(x.c) * 0xCD9E8D57u;
        x = { uint(second >> 32) ^ x.b ^ keyLow, uint(second),
              uint(first >> 32) ^ x.d ^ keyHigh, uint(first) };
        keyLow += 0x9E3779B9u;
        keyHigh += 0xBB67AE85u;
    }
    return x;
}

// In [0, 1), from the top 24 bits.
float unitInterval(uint bits) { return float(int(bits >> 8)) * 5.9604644775390625e-8f; }

// A block serves four uniform draws, or two wider ones.
uint64_t wideBits(int64_t seed, int64_t position)
{
    let block = philox(seed, position >> 1);
    let odd = (position & 1) != 0;
    return uint64_t(odd ? block.c : block.a) << 32 | (odd ? block.d : block.b);
}

public namespace random
{
    public float rand(int64_t seed, int64_t position)
    {
        let block = philox(seed, position >> 2);
        let odd = (position & 1) != 0;
        let bits = (position & 2) != 0 ? (odd ? block.d : block.c) : (odd ? block.b : block.a);
        return unitInterval(bits);
    }

    // The draws from `position` on. Both it and N are multiples of four.
    public float[N] randWide<let N : int>(int64_t seed, int64_t position)
    {
        float draws[N];
        [unroll] for (int i = 0; i < N; i += 4)
        {
            let block = philox(seed, position + i >> 2);
            draws[i] = unitInterval(block.a);
            draws[i + 1] = unitInterval(block.b);
            draws[i + 2] = unitInterval(block.c);
            draws[i + 3] = unitInterval(block.d);
        }
        return draws;
    }

    // Box and Muller's transform.
    public float randn(int64_t seed, int64_t position)
    {
        let bits = wideBits(seed, position);
        let aboveZero = (float(uint(bits >> 32)) + 0.5f) * 2.3283064365386963e-10f;
        let radius = math.sqrt(-2.0f * math.log(aboveZero));
        return radius * math.cos(6.283185307179586f * unitInterval(uint(bits)));
    }

    public int64_t randint64(int64_t seed, int64_t position, int64_t low, int64_t high)
    {
        let span = uint64_t(high) - uint64_t(low);
        return span == 0 ? low : int64_t(uint64_t(low) + wideBits(seed, position) % span);
    }
}
