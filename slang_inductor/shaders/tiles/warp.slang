implementing tiles;

// Four matrices of 8 × 8, for whose lines the warp's threads each give the address of one.
uint4 loadMatrices(uint4* line, bool transposes) { __intrinsic_asm "load_matrices($0, $1)"; }

// 16 × 16 times 16 × 8.
float4 multiplyHalf(bool isBFloat, uint4 a, uint b0, uint b1, float4 sums)
{
    __intrinsic_asm "multiply_matrices($0, $1, $2, $3, $4)";
}

float ofLaneApart(float x, int bits) { __intrinsic_asm "__shfl_xor_sync(0xffffffff, $0, $1)"; }

float readFloat(uint4* start, int at) { __intrinsic_asm "((float*)$0)[$1]"; }

void writeWord(uint4* start, int at, uint word) { __intrinsic_asm "(((uint*)$0)[$1] = $2)"; }

void writeFloats(uint4* start, int pair, float first, float second)
{
    __intrinsic_asm "(((float2*)$0)[$1] = make_float2($2, $3))";
}

// Of the left and the right eight columns, a thread has two neighbours in each of two rows.
public struct WarpSum : ISum
{
    public float elements[8];

    public float get(int i) { return elements[i]; }
    [mutating] public void set(int i, float value) { elements[i] = value; }
}

// CUDA's tensor cores, from Ampere on. It takes the arguments of Vulkan's cooperative matrices.
// On Hopper four warps may be Joined.
public struct Cooperative<
    T, E : IElement, let Rows : int, let Columns : int, let Depth : int, let Converts : bool,
    let Lean : bool, let Quads : int, let Joined : int = 1> : IUnit
{
    public static const int M = 16;
    public static const int N = 16;
    public static const int K = 16;
    public static const int TEAM = 32;
    public static const int LANES = 8;
    public static const int PADDING = 4;
    public static const bool INDEPENDENT = true;
    public static const bool CONVERTS = Converts;
    public static const bool LEAN = Lean;
    public static const int STAGES = 2;
    public static const int JOINED = Joined;
    public static const bool BFLOAT = E is BFloat;

    public typealias Left = uint4;
    public typealias Right = uint4;
    public typealias Sum = WarpSum;

    static int lane() { return threadIndex() & 31; }
    static int rowOf(int element) { return (lane() >> 2) + (element & 2) * 4; }
    static int columnOf(int element) { return (lane() & 3) * 2 + (element & 1) + (element & 4) * 2; }

    public static uint4 read(int at) { return Shared<Quads>.read(at); }
    public static void write(int at, uint4 quad) { Shared<Quads>.write(at, quad); }
    public static void sync() { __intrinsic_asm "__syncwarp()"; }
    public static bool any(bool condition) { __intrinsic_asm "__any_sync(0xffffffff, $0)"; }
    public static uint4 widen(uint4 bits) { return bits; }

    public static uint4 narrow(float sums[8])
    {
        uint4 quad;
        let values = bit_cast<E.Value[8]>(sums);
        [unroll] for (int i = 0; i < 4; i++)
            quad[i] = E.encodePair(values[2 * i], values[2 * i + 1]);
        return quad;
    }

    // The four matrices go down the lines first, or else along them.
    static uint4 fragment(int at, int quads, bool downFirst, bool transposes)
    {
        let line = downFirst ? lane() & 15 : (lane() & 7) + (lane() >> 4) * 8;
        let quad = downFirst ? lane() >> 4 : lane() >> 3 & 1;
        return loadMatrices(tileMemory() + at + line * (quads + 1) + quad, transposes);
    }

    public static Left left<let Deep : bool>(int at, int quads)
    {
        return fragment(at, quads, Deep, !Deep);
    }

    public static Right right<let Deep : bool>(int at, int quads)
    {
        return fragment(at, quads, !Deep, !Deep);
    }

    public static Left convert(Sum sum) { return narrow(sum.elements); }

    public override static void put(Left operand, int at, int quads)
    {
        [unroll] for (int i = 0; i < 4; i++)
        {
            let line = at + rowOf(2 * i) * (quads + 1);
            writeWord(tileMemory() + line, columnOf(2 * i) / 2, operand[i]);
        }
    }

    public static Left gather<A : IMatrix>(A matrix, int row, int depth) { return uint4(0); }

    public static Sum filled(float value)
    {
        Sum sum;
        [unroll] for (int i = 0; i < 8; i++) sum.elements[i] = value;
        return sum;
    }

    public static Sum spread<let ByRow : bool>(int at)
    {
        Sum sum;
        [unroll] for (int i = 0; i < 8; i++)
            sum.elements[i] = readFloat(tileMemory() + at, ByRow ? rowOf(i) : columnOf(i));
        return sum;
    }

    public static Sum multiplyAdd(Left a, Right b, Sum sum)
    {
        [unroll] for (int side = 0; side < 2; side++)
        {
            float4 part;
            [unroll] for (int i = 0; i < 4; i++) part[i] = sum.elements[4 * side + i];
            part = multiplyHalf(BFLOAT, a, b[2 * side], b[2 * side + 1], part);
            [unroll] for (int i = 0; i < 4; i++) sum.elements[4 * side + i] = part[i];
        }
        return sum;
    }

    public static void store(Sum sum, int at, int quads)
    {
        [unroll] for (int i = 0; i < 8; i += 2)
        {
            let line = at + rowOf(i) * (quads + 1);
            writeFloats(tileMemory() + line, columnOf(i) / 2, sum.get(i), sum.get(i + 1));
        }
    }

    public static override int firstInRow(int element) { return element & 2; }

    public static override Sum alongRows(Sum fragment, bool maximum, int scratch)
    {
        Sum result;
        [unroll] for (int first = 0; first < 4; first += 2)
        {
            var found = fragment.get(first);
            [unroll] for (int n = 1; n < 6; n++)  // Its own three others, and then other threads'.
            {
                let other = n < 4 ? fragment.get(first + n % 2 + n / 2 * 4) : ofLaneApart(found, n - 3);
                found = maximum ? max(found, other) : found + other;
            }
            [unroll] for (int n = 0; n < 4; n++) result.set(first + n % 2 + n / 2 * 4, found);
        }
        return result;
    }
}
