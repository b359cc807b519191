implementing tiles;

// An operand in global memory, whose lines run the way that memory does.
public interface IMatrix
{
    // The bits of the unit's LANES elements from `position` on. Outside the matrix they are zero.
    uint4 load(int line, int position);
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
    // Only where teams are not independent.
    static Left gather<A : IMatrix>(A matrix, int row, int depth);

    static Sum filled(float value);
    // The floats from `at` on: one for each row, or one for each column.
    static Sum spread<let ByRow : bool>(int at);
    static Sum multiplyAdd(Left a, Right b, Sum sum);
    static void store(Sum sum, int at, int quads);
}

struct Shared<let Quads : int>
{
    static groupshared uint4 quads[Quads];
}

// Where a line starts. It is also the size of so many lines.
public int lineAt<U : IUnit>(int line, int quads)
{
    return line * quads + int(uint(line * U.PADDING) / 4);
}

public int teamIndex<U : IUnit>() { return int(uint(threadIndex()) / U.TEAM); }
public int memberIndex<U : IUnit>() { return int(uint(threadIndex()) % U.TEAM); }
