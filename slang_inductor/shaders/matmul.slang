// A group's tile of a matrix product. A convolution is one too, whose operands gather windows.
module matmul;

import tiles;

// Groups that run together share a band of rows, so that both operands stay in the cache.
public int2 tileOf(uint group, uint rowTiles, uint columnTiles)
{
    const uint BAND = 8;
    let first = group / (BAND * columnTiles) * BAND;
    let within = group % (BAND * columnTiles);
    let height = min(BAND, rowTiles - first);
    return int2(first + within % height, within / height);
}

// The terms of a product with gaps, such as a transposed convolution. A term in a gap is zero.
public interface ITerms
{
    float term(int row, int column, int depth);
}

// Tiles fill a gap by loading zero for one factor, which gives NaN if the other is infinite. So a
// sum that is NaN is made again, term by term. That is slow, but it stops at a true NaN.
public struct Recounting<C : IOutput, T : ITerms> : IOutput
{
    public static const int LANES = C.LANES;
    public C output;
    public T terms;
    public int start, stop;

    public void store(int row, int column, float sums[8])
    {
        var suspect = false;
        [unroll] for (int lane = 0; lane < LANES; lane++) suspect |= sums[lane] != sums[lane];
        for (int lane = 0; suspect && lane < LANES; lane++)
        {
            float total = 0;
            for (int depth = start; depth < stop && total == total; depth++)
                total += terms.term(row, column + lane, depth);
            // Indexing by `lane` would move the sums out of registers.
            [unroll] for (int i = 0; i < LANES; i++)
                if (i == lane && sums[i] != sums[i]) sums[i] = total;
        }
        output.store(row, column, sums);
    }
}

// An operand's tile has Outer rows or columns. It is Deep, 1 and not 0, if memory runs along K.
struct Side<U : IUnit, let Outer : int, let Depth : int, let Deep : int, let Threads : int>
{
    static const int LENGTH = Deep * Depth + (1 - Deep) * Outer;
    typealias Tile = Transfer<U, Outer * Depth / LENGTH, LENGTH, Threads>;
    Tile tile;
    int outer, at;

    __init(int outer, int at)
    {
        this.outer = outer;
        this.at = at;
    }

    static int size() { return Tile.size(); }

    [mutating] void fetch<A : IMatrix>(A matrix, int depth)
    {
        tile.fetch(matrix, Deep == 1 ? outer : depth, Deep == 1 ? depth : outer);
    }

    void stash() { tile.stash(at); }

    Staged<U, LENGTH, Deep == 1> staged(int first)
    {
        return Staged<U, LENGTH, Deep == 1>(at).from(first);
    }
}

// Down × Across teams share Rows × Columns sums, and take Depth of K in a step.
//
// Each stage works ahead of the next: global loads by a step, and shared loads by a fragment,
// unless the unit is lean.
public struct Product<
    U : IUnit, let Rows : int, let Columns : int, let Depth : int, let Down : int, let Across : int,
    let LeftDeep : int, let RightDeep : int>
{
    typealias LeftSide = Side<U, Rows, Depth, LeftDeep, Down * Across * U.TEAM>;
    typealias RightSide = Side<U, Columns, Depth, RightDeep, Down * Across * U.TEAM>;
    typealias Share = Sums<U, Rows / Down, Columns / Across>;

    public static void run<A : IMatrix, B : IMatrix, C : IOutput>(
        A a, B b, C output, int2 tile, int start, int stop)
    {
        let corner = tile * int2(Rows, Columns);
        let team = teamIndex<U>();
        let own = int2(team / Across * (Rows / Down), team % Across * (Columns / Across));
        var sums = Share(0);
        var left = LeftSide(corner.x, 0);
        var right = RightSide(corner.y, LeftSide.size());
        if (U.LEAN) addLeanly(sums, left, right, a, b, own, start, stop);
        else addAhead(sums, left, right, a, b, own, start, stop);
        GroupMemoryBarrierWithGroupSync();
        sums.emit(output, corner.x + own.x, corner.y + own.y);
    }

    [ForceInline] static void addLeanly<A : IMatrix, B : IMatrix>(
        inout Share sums, inout LeftSide left, inout RightSide right, A a, B b, int2 own, int start,
        int stop)
    {
        if (start >= stop) return;
        left.fetch(a, start);
        right.fetch(b, start);
        for (int depth = start; depth < stop; depth += Depth)
        {
            GroupMemoryBarrierWithGroupSync();
            advance(left, right, a, b, depth + Depth < stop ? depth + Depth : depth);
            sums.add(left.staged(own.x), right.staged(own.y), Count<Depth>());
        }
    }

    [ForceInline] static void addAhead<A : IMatrix, B : IMatrix>(
        inout Share sums, inout LeftSide left, inout RightSide right, A a, B b, int2 own, int start,
        int stop)
    {
        Factors<U, Rows / Down, Columns / Across> factors;
        if (start < stop)
        {
            left.fetch(a, start);
            right.fetch(b, start);
            advance(left, right, a, b, start + Depth < stop ? start + Depth : start);
            factors.load(left.staged(own.x), right.staged(own.y), 0);
        }
        for (int depth = start; depth < stop; depth += Depth)
        {
            [unroll] for (int k = U.K; k <= Depth; k += U.K)
            {
                if (k == Depth)
                {
                    GroupMemoryBarrierWithGroupSync();
                    // A needless load at the end costs less than a branch in every step.
                    advance(left, right, a, b, depth + 2 * Depth < stop ? depth + 2 * Depth : depth);
                }
                let current = factors;
                factors.load(left.staged(own.x), right.staged(own.y), k % Depth);
                sums.add(current);
            }
        }
    }

    static void advance<A : IMatrix, B : IMatrix>(
        inout LeftSide left, inout RightSide right, A a, B b, int depth)
    {
        left.stash();
        right.stash();
        GroupMemoryBarrierWithGroupSync();
        left.fetch(a, depth);
        right.fetch(b, depth);
    }
}
