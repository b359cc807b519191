implementing tiles;

#define FRAGMENT(Element, rows, columns, use) \
    linalg.CoopMat<Element, MemoryScope.Subgroup, rows, columns, linalg.CoopMatMatrixUse.use>
#define BY_ROW linalg.CoopMatMatrixLayout.RowMajor
#define BY_COLUMN linalg.CoopMatMatrixLayout.ColumnMajor

#ifndef NO_MATRICES_IN_STRUCTS
public struct CooperativeSum<let M : int, let N : int> : ISum
{
    public FRAGMENT(float, M, N, MatrixAccumulator) matrix;

    public float get(int i) { return matrix[i]; }
    [mutating] public void set(int i, float value) { matrix[i] = value; }
}

#define OPERAND(T, rows, columns, use) FRAGMENT(T, rows, columns, use)
#define KEEP_OPERAND(Kind, matrix) matrix
#define KEEP_SUM(matrix) { matrix }
#define MATRIX(kept) kept
#else
// Between two instructions a thread keeps its own elements of a matrix, as plain numbers. The
// driver's optimiser removes the copies.
public struct CooperativeSum<let M : int, let N : int> : ISum
{
    typealias Matrix = FRAGMENT(float, M, N, MatrixAccumulator);
    static const int COUNT = M * N / SUBGROUP_SIZE;
    float elements[COUNT];

    public float get(int i) { return elements[i]; }
    [mutating] public void set(int i, float value) { elements[i] = value; }

    internal static This of(Matrix matrix)
    {
        This kept;
        [unroll] for (int i = 0; i < COUNT; i++) kept.elements[i] = matrix[i];
        return kept;
    }

    internal property Matrix matrix
    {
        get
        {
            var result = Matrix(0);
            [unroll] for (int i = 0; i < COUNT; i++) result[i] = elements[i];
            return result;
        }
    }
}

// In pairs, or each element would take a register.
public struct CooperativeOperand<
    T : ICoopElement, let Rows : int, let Columns : int, let Use : linalg.CoopMatMatrixUse>
{
    typealias Matrix = linalg.CoopMat<T, MemoryScope.Subgroup, Rows, Columns, Use>;
    static const int PAIRS = Rows * Columns / SUBGROUP_SIZE / 2;
    uint pairs[PAIRS];

    public __init() {}

    internal static This of(Matrix matrix)
    {
        This kept;
        [unroll] for (int i = 0; i < PAIRS; i++)
            kept.pairs[i] = bit_cast<uint>(vector<T, 2>(matrix[2 * i], matrix[2 * i + 1]));
        return kept;
    }

    internal property Matrix matrix
    {
        get
        {
            var result = Matrix(bit_cast<vector<T, 2>>(0u).x);
            [unroll] for (int i = 0; i < 2 * PAIRS; i++)
                result[i] = bit_cast<vector<T, 2>>(pairs[i / 2])[i % 2];
            return result;
        }
    }
}

#define OPERAND(T, rows, columns, use) CooperativeOperand<T, rows, columns, linalg.CoopMatMatrixUse.use>
#define KEEP_OPERAND(Kind, matrix) Kind.of(matrix)
#define KEEP_SUM(matrix) Sum.of(matrix)
#define MATRIX(kept) kept.matrix
#endif

// The device's own matrix instructions. T is Slang's type for the 16-bit float E.
public struct Cooperative<
    T : ICoopElement, E : IElement, let Rows : int, let Columns : int, let Depth : int,
    let Converts : bool, let Lean : bool, let Quads : int> : IUnit
{
    public static const int M = Rows;
    public static const int N = Columns;
    public static const int K = Depth;
    public static const int TEAM = SUBGROUP_SIZE;
    public static const int LANES = 8;
    public static const int PADDING = 4;
    public static const bool INDEPENDENT = true;
    public static const bool CONVERTS = Converts;
    public static const bool LEAN = Lean;
    public static const int STAGES = 1;
    public static const int JOINED = 1;
    public static const bool BFLOAT = E is BFloat;

    public typealias Left = OPERAND(T, Rows, Depth, MatrixA);
    public typealias Right = OPERAND(T, Depth, Columns, MatrixB);
    public typealias Sum = CooperativeSum<Rows, Columns>;
    typealias LeftMatrix = FRAGMENT(T, Rows, Depth, MatrixA);
    typealias RightMatrix = FRAGMENT(T, Depth, Columns, MatrixB);
    typealias Floats = FRAGMENT(float, Rows, Columns, MatrixAccumulator);

    public static uint4 read(int at) { return Shared<Quads>.read(at); }
    public static void write(int at, uint4 quad) { Shared<Quads>.write(at, quad); }

    public static void sync()
    {
#ifdef NO_SUBGROUP_BARRIER
        // Lavapipe counts a subgroup's barrier as the group's, and its lanes never part.
        spirv_asm { OpMemoryBarrier Subgroup AcquireRelease|WorkgroupMemory; };
#else
        spirv_asm { OpControlBarrier Subgroup Subgroup AcquireRelease|WorkgroupMemory; };
#endif
    }

    public static bool any(bool condition) { return WaveActiveAnyTrue(condition); }

    public static uint4 widen(uint4 bits) { return bits; }

    public static uint4 narrow(float sums[8])
    {
        uint4 quad;
        let values = bit_cast<E.Value[8]>(sums);
        [unroll] for (int i = 0; i < 4; i++)
            quad[i] = E.encodePair(values[2 * i], values[2 * i + 1]);
        return quad;
    }

    public static Left left<let Deep : bool>(int at, int quads)
    {
        if (Deep) return KEEP_OPERAND(Left, LeftMatrix.Load<BY_ROW>(Shared<Quads>.quads, at, quads + 1));
        return KEEP_OPERAND(Left, LeftMatrix.Load<BY_COLUMN>(Shared<Quads>.quads, at, quads + 1));
    }

    public static Right right<let Deep : bool>(int at, int quads)
    {
        if (Deep) return KEEP_OPERAND(Right, RightMatrix.Load<BY_COLUMN>(Shared<Quads>.quads, at, quads + 1));
        return KEEP_OPERAND(Right, RightMatrix.Load<BY_ROW>(Shared<Quads>.quads, at, quads + 1));
    }

    public static Left convert(Sum sum)
    {
        if (!Converts) return Left();
        var floats = sum.matrix;
        // The conversion may truncate. This factor makes up for that on average, so the error is
        // under 3/4 of the last place. Rounding that keeps NaN would take a tenth of attention's time.
        if (BFLOAT)
        {
            [unroll] for (int i = 0; i < M * N / TEAM; i++)
                floats[i] = asfloat(asuint(floats[i] * 1.002818) & 0xffff0000);
        }
        return converted(floats);
    }

    public override static Left convertRounded(Sum sum)
    {
        if (!Converts) return Left();
        return converted(sum.matrix);
    }

    public override static void put(Left operand, int at, int quads)
    {
        MATRIX(operand).Store<BY_ROW>(Shared<Quads>.quads, at, quads + 1);
    }

    static Left converted(Floats floats)
    {
        return spirv_asm {
            OpCapability CooperativeMatrixConversionsNV;
            OpExtension "SPV_NV_cooperative_matrix2";
            result:$$Left = OpFConvert $floats
        };
    }

    public static Left gather<A : IMatrix>(A matrix, int row, int depth) { return Left(); }

    public static Sum filled(float value) { return KEEP_SUM(Floats(value)); }

    public static Sum spread<let ByRow : bool>(int at)
    {
        if (ByRow) return KEEP_SUM(Floats.Load<BY_COLUMN>(Shared<Quads>.quads, at, 0));
        return KEEP_SUM(Floats.Load<BY_ROW>(Shared<Quads>.quads, at, 0));
    }

    public static Sum multiplyAdd(Left a, Right b, Sum sum)
    {
        let result = linalg.coopMatMulAdd<float, false>(MATRIX(a), MATRIX(b), sum.matrix);
        return KEEP_SUM(result);
    }

    public static void store(Sum sum, int at, int quads)
    {
        sum.matrix.Store<BY_ROW>(Shared<Quads>.quads, at, quads + 1);
    }
}
