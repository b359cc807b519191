implementing tiles;

public struct Block<let Height : int> : ISum
{
    public float4 rows[Height];

    public float get(int i) { return rows[i / 4][i % 4]; }
    [mutating] public void set(int i, float value) { rows[i / 4][i % 4] = value; }
}

Block<4> transposed(Block<4> block)
{
    Block<4> result;
    [unroll] for (int i = 0; i < 16; i++) result.set(i, block.get(i % 4 * 4 + i / 4));
    return result;
}

// Multiplies in float32 on any device. Each thread has a block of Height × 4 in every fragment.
// Lower blocks take fewer registers, and more threads, which read more for each product.
public struct Plain<E : IElement, let Height : int, let Lean : bool, let Quads : int> : IUnit
{
    public static const int M = 16;
    public static const int N = 16;
    public static const int K = 4;
    public static const int TEAM = 64 / Height;
    public static const int LANES = 4;
    public static const int PADDING = 1;
    public static const bool INDEPENDENT = false;
    public static const bool CONVERTS = false;
    public static const bool LEAN = Lean;
    public static const int STAGES = 1;
    public static const int JOINED = 1;
    public static const bool BFLOAT = false;

    public typealias Left = Block<Height>;
    public typealias Right = Block<4>;
    public typealias Sum = Block<Height>;

    // In Z order, threads that read the same quad are neighbours, whose reads a GPU merges.
    static int down() { return threadIndex() >> 1 & 1 | threadIndex() >> 2 & 2; }
    static int across() { return threadIndex() & 1 | threadIndex() >> 1 & 2; }
    // Each 16 threads of a team have other rows of the same four.
    static int top() { return Height == 4 ? 0 : (threadIndex() & TEAM - 1) / 16 * Height; }

    public static uint4 read(int at) { return Shared<Quads>.read(at); }
    public static void write(int at, uint4 quad) { Shared<Quads>.write(at, quad); }
    public static void sync() { GroupMemoryBarrierWithGroupSync(); }
    public static bool any(bool condition) { return true; }
    public static override int firstInRow(int element) { return element & ~3; }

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

    // Lines of the memory, from the quad `first` on.
    static Block<Lines> lines<let Lines : int>(int first, int quads)
    {
        Block<Lines> result;
        [unroll] for (int i = 0; i < Lines; i++) result.rows[i] = asfloat(read(first + i * quads));
        return result;
    }

    public static Left left<let Deep : bool>(int at, int quads)
    {
        if (Deep) return lines<Height>(at + down() * (4 * quads + PADDING) + top() * quads, quads);
        let columns = lines<4>(at + down(), quads);
        Left result;
        [unroll] for (int i = 0; i < 4 * Height; i++) result.set(i, columns.rows[i % 4][top() + i / 4]);
        return result;
    }

    public static Right right<let Deep : bool>(int at, int quads)
    {
        if (Deep) return transposed(lines<4>(at + across() * (4 * quads + PADDING), quads));
        return lines<4>(at + across(), quads);
    }

    public static Left convert(Sum sum) { return sum; }

    public static Left gather<A : IMatrix>(A matrix, int row, int depth)
    {
        Left result;
        [unroll] for (int i = 0; i < Height; i++)
            result.rows[i] = asfloat(widen(matrix.load(row + 4 * down() + top() + i, depth)));
        return result;
    }

    public static Sum filled(float value)
    {
        Sum result;
        [unroll] for (int i = 0; i < Height; i++) result.rows[i] = value;
        return result;
    }

    public static Sum spread<let ByRow : bool>(int at)
    {
        let values = asfloat(read(at + (ByRow ? down() : across())));
        Sum result;
        [unroll] for (int i = 0; i < Height; i++)
            result.rows[i] = ByRow ? float4(values[top() + i]) : values;
        return result;
    }

    public static Sum multiplyAdd(Left a, Right b, Sum sum)
    {
        [unroll] for (int k = 0; k < 4; k++)
        {
            [unroll] for (int i = 0; i < Height; i++)
#ifdef D3D12  // Its `fma` is for doubles.
                sum.rows[i] = mad(float4(a.rows[i][k]), b.rows[k], sum.rows[i]);
#else
                sum.rows[i] = fma(float4(a.rows[i][k]), b.rows[k], sum.rows[i]);
#endif
        }
        return sum;
    }

    public static void store(Sum sum, int at, int quads)
    {
        let first = at + down() * (4 * quads + PADDING) + top() * quads + across();
        [unroll] for (int i = 0; i < Height; i++) write(first + i * quads, asuint(sum.rows[i]));
    }
}
