implementing tiles;

public struct Block : ISum
{
    public float4 rows[4];

    public float get(int i) { return rows[i / 4][i % 4]; }
    [mutating] public void set(int i, float value) { rows[i / 4][i % 4] = value; }

    internal Block transposed()
    {
        Block result;
        [unroll] for (int i = 0; i < 16; i++) result.set(i, get(i % 4 * 4 + i / 4));
        return result;
    }
}

// Multiplies in float32 on any device. Each of 16 threads has a 4×4 block of every fragment.
public struct Plain<E : IElement, let Quads : int> : IUnit
{
    public static const int M = 16;
    public static const int N = 16;
    public static const int K = 4;
    public static const int TEAM = 16;
    public static const int LANES = 4;
    public static const int PADDING = 1;
    public static const bool INDEPENDENT = false;
    public static const bool CONVERTS = false;

    public typealias Left = Block;
    public typealias Right = Block;
    public typealias Sum = Block;

    // In Z order, threads that read the same quad are neighbours, whose reads a GPU merges.
    static int down() { return threadIndex() >> 1 & 1 | threadIndex() >> 2 & 2; }
    static int across() { return threadIndex() & 1 | threadIndex() >> 1 & 2; }

    public static uint4 read(int at) { return Shared<Quads>.quads[at]; }
    public static void write(int at, uint4 quad) { Shared<Quads>.quads[at] = quad; }
    public static void sync() { GroupMemoryBarrierWithGroupSync(); }
    public static bool any(bool condition) { return true; }

    public static uint4 widen(uint4 bits)
    {
        if (E.BYTES == 4) return bits;
        uint4 quad;
        [unroll] for (int i = 0; i < 4; i++)
            quad[i] = bit_cast<uint>(E.decode(bits[i / 2] >> i % 2 * 16));
        return quad;
    }

    public static uint4 narrow(float sums[8])
    {
        return asuint(float4(sums[0], sums[1], sums[2], sums[3]));
    }

    // The block at `outer` along M or N. Its rows are the memory's lines.
    static Block block<let Deep : bool>(int at, int quads, int outer)
    {
        let first = at + (Deep ? outer * (4 * quads + PADDING) : outer);
        Block result;
        [unroll] for (int i = 0; i < 4; i++) result.rows[i] = asfloat(read(first + i * quads));
        return result;
    }

    public static Block left<let Deep : bool>(int at, int quads)
    {
        let lines = block<Deep>(at, quads, down());
        return Deep ? lines : lines.transposed();
    }

    public static Block right<let Deep : bool>(int at, int quads)
    {
        let lines = block<Deep>(at, quads, across());
        return Deep ? lines.transposed() : lines;
    }

    public static Block convert(Block sum) { return sum; }

    public static Block gather<A : IMatrix>(A matrix, int row, int depth)
    {
        Block result;
        [unroll] for (int i = 0; i < 4; i++)
            result.rows[i] = asfloat(widen(matrix.load(row + 4 * down() + i, depth)));
        return result;
    }

    public static Block filled(float value)
    {
        Block result;
        [unroll] for (int i = 0; i < 4; i++) result.rows[i] = value;
        return result;
    }

    public static Block spread<let ByRow : bool>(int at)
    {
        let values = asfloat(read(at + (ByRow ? down() : across())));
        Block result;
        [unroll] for (int i = 0; i < 4; i++) result.rows[i] = ByRow ? float4(values[i]) : values;
        return result;
    }

    public static Block multiplyAdd(Block a, Block b, Block sum)
    {
        [unroll] for (int k = 0; k < 4; k++)
        {
            [unroll] for (int i = 0; i < 4; i++)
                sum.rows[i] = fma(float4(a.rows[i][k]), b.rows[k], sum.rows[i]);
        }
        return sum;
    }

    public static void store(Block sum, int at, int quads)
    {
        let first = at + down() * (4 * quads + PADDING) + across();
        [unroll] for (int i = 0; i < 4; i++) write(first + i * quads, asuint(sum.rows[i]));
    }
}
