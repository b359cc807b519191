implementing tiles;

// An operand in global memory, whose lines run the way that memory does.
public interface IMatrix
{
    // The bits of the unit's LANES elements from `position` on. Outside the matrix they are zero.
    uint4 load(int line, int position);
#ifdef CUDA
    // The same into shared memory, where it is after `awaitCopies`.
    void copy(int line, int position, uint4* place) { *place = load(line, position); }
#endif
}

public interface IOutput
{
    static const int LANES;

    // Takes the first LANES sums. Outside the matrix it does nothing.
    void store(int row, int column, float sums[8]);
}

public struct Unwanted : IOutput
{
    public static const int LANES = 1;
    public void store(int row, int column, float sums[8]) {}
}

// A thread's part of an M×N fragment of sums. Only the unit knows which elements those are.
public interface ISum
{
    float get(int i);
    [mutating] void set(int i, float value);
}

// How TEAM threads add the product of an M×K and a K×N fragment to their sums.
//
// A fragment in shared memory starts at the quad `at`, in lines of `quads` quads. It is `Deep` if
// those lines run along K.
public interface IUnit
{
    static const int M;
    static const int N;
    static const int K;
    static const int TEAM;
    // Elements of an operand in a quad.
    static const int LANES;
    // Quads that are left out in every four lines, to spread them over the memory's banks.
    static const int PADDING;
    // Whether a team is a subgroup, which may branch and wait apart from the other teams.
    static const bool INDEPENDENT;
    // Whether `convert` works.
    static const bool CONVERTS;
    // Whether a fragment is loaded only when it is needed. That saves registers, and hides less
    // of the wait for it.
    static const bool LEAN;
    // It is 2 where tiles can be copied to shared memory in the background.
    static const int STAGES;
    // How many teams multiply as one, in the background. They must branch alike.
    static const int JOINED;
    static const bool BFLOAT;

    associatedtype Left;
    associatedtype Right;
    associatedtype Sum : ISum;

    static uint4 read(int at);
    static void write(int at, uint4 quad);
    // Makes a team's writes to shared memory visible to it.
    static void sync();
    // True if it is true for any of the team's threads, and perhaps otherwise.
    static bool any(bool condition);

    // An operand's quad, from what `IMatrix.load` gave, or from LANES sums.
    static uint4 widen(uint4 bits);
    static uint4 narrow(float sums[8]);

    static Left left<let Deep : bool>(int at, int quads);
    static Right right<let Deep : bool>(int at, int quads);
    static Left convert(Sum sum);
    // The same for sums that need no rounding. It is also right for the largest, and for infinities.
    static Left convertRounded(Sum sum) { return convert(sum); }
    // Stores what `convert` gave, so that `left<true>` finds it.
    static void put(Left operand, int at, int quads) {}
    // Only where teams are not independent.
    static Left gather<A : IMatrix>(A matrix, int row, int depth);

    static Sum filled(float value);
    // The floats from `at` on: one for each row, or one for each column.
    static Sum spread<let ByRow : bool>(int at);
    static Sum multiplyAdd(Left a, Right b, Sum sum);
    static void store(Sum sum, int at, int quads);

    // One element that stands for all that a thread is known to have in the same row.
    static int firstInRow(int element) { return element; }

    // Gives every element the maximum, or the sum, of its row.
    static Sum alongRows(Sum fragment, bool maximum, int scratch)
    {
        return alongRowsInMemory<This>(fragment, maximum, scratch);
    }
}

U.Sum alongRowsInMemory<U : IUnit>(U.Sum fragment, bool maximum, int scratch)
{
    const int QUADS = U.N / 4;
    let totals = scratch + lineAt<U>(U.M, QUADS);
    U.sync();
    U.store(fragment, scratch, QUADS);
    U.sync();
    for (int quad = memberIndex<U>(); quad < U.M / 4; quad += U.TEAM)
    {
        float4 found;
        [unroll] for (int i = 0; i < 4; i++)
        {
            let line = scratch + lineAt<U>(4 * quad + i, QUADS);
            var v = asfloat(U.read(line));
            [unroll] for (int j = 1; j < QUADS; j++)
                v = maximum ? max(v, asfloat(U.read(line + j))) : v + asfloat(U.read(line + j));
            found[i] = maximum ? max(max(v.x, v.y), max(v.z, v.w)) : v.x + v.y + (v.z + v.w);
        }
        U.write(totals + quad, asuint(found));
    }
    U.sync();
    return U.spread<true>(totals);
}

#ifdef CUDA
// Only memory that a launch asks for may exceed 48 KB.
uint4* tileMemory() { __intrinsic_asm "(tile_memory)"; }
#endif

struct Shared<let Quads : int>
{
#ifdef CUDA
    static uint4 read(int at) { return tileMemory()[at]; }
    static void write(int at, uint4 quad) { tileMemory()[at] = quad; }
#else
    static groupshared uint4 quads[Quads];

    static uint4 read(int at) { return quads[at]; }
    static void write(int at, uint4 quad) { quads[at] = quad; }
#endif
}

// Where a line starts. It is also the size of so many lines.
public int lineAt<U : IUnit>(int line, int quads)
{
    return line * quads + int(uint(line * U.PADDING) / 4);
}

public int teamIndex<U : IUnit>() { return int(uint(threadIndex()) / U.TEAM); }
public int memberIndex<U : IUnit>() { return int(uint(threadIndex()) % U.TEAM); }
