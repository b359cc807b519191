implementing tiles;

// Where a team finds its left fragments. Both coordinates count elements.
public interface ILeft<U : IUnit>
{
    U.Left left(int row, int depth);
}

// Part of an operand in shared memory, from the quad `at` on, in lines of Length elements.
public struct Staged<U : IUnit, let Length : int, let Deep : bool> : ILeft<U>
{
    static const int QUADS = Length / U.LANES;
    int at;

    public __init(int at) { this.at = at; }

    int place(int outer, int depth)
    {
        let position = uint(Deep ? depth : outer);
        return at + lineAt<U>(Deep ? outer : depth, QUADS) + int(position / U.LANES);
    }

    // The part from a row of the left operand on, or from a column of the right.
    public This from(int outer) { return This(place(outer, 0)); }

    public U.Left left(int row, int depth) { return U.left<Deep>(place(row, depth), QUADS); }
    public U.Right right(int column, int depth) { return U.right<Deep>(place(column, depth), QUADS); }
}

// A tile on its way from global to shared memory. Its loads are in flight between the two calls.
public struct Transfer<U : IUnit, let Lines : int, let Length : int, let Threads : int>
{
    static const int QUADS = Length / U.LANES;
    static const int EACH = (Lines * QUADS + Threads - 1) / Threads;
    uint4 bits[EACH];

    public static int size() { return lineAt<U>(Lines, QUADS); }

    // The line, and the quad in it, that a thread moves in iteration `i`.
    static int2 share(int i)
    {
        let thread = uint(threadIndex());
        if (Threads % QUADS != 0)
            return int2((thread + i * Threads) / QUADS, (thread + i * Threads) % QUADS);
        var line = thread / QUADS;
        // Eight threads store at once. Lines of five quads share no bank if they are four apart.
        if (QUADS == 4 && U.PADDING == 4 && Threads % 32 == 0)
            line = line & ~7u | (line & 1) << 2 | (line & 6) >> 1;
        return int2(line + i * Threads / QUADS, thread % QUADS);
    }

    static bool isInside(int i) { return (i + 1) * Threads <= Lines * QUADS || share(i).x < Lines; }

    [mutating] public void fetch<A : IMatrix>(A matrix, int line, int position)
    {
        [unroll] for (int i = 0; i < EACH; i++)
        {
            if (isInside(i))
                bits[i] = matrix.load(line + share(i).x, position + share(i).y * U.LANES);
        }
    }

    public void stash(int at)
    {
        [unroll] for (int i = 0; i < EACH; i++)
            if (isInside(i)) U.write(at + lineAt<U>(share(i).x, QUADS) + share(i).y, U.widen(bits[i]));
    }
}

// A team's Rows of a left operand, for use with many right ones. Cooperative fragments stay in
// registers, or in shared memory if the unit is lean. Plain ones would fit in neither, and are read
// again through the cache.
public struct Resident<U : IUnit, A : IMatrix, let Rows : int, let Length : int> : ILeft<U>
{
    U.Left held[Rows / U.M][Length / U.K];
    A matrix;
    int row, at;

    // The shared memory that the rows of all Teams go on using.
    public static int size<let Teams : int>()
    {
        return U.INDEPENDENT && U.LEAN ? lineAt<U>(Teams * Rows, Length / U.LANES) : 0;
    }

    // All Teams take part, whose rows start at `first`. It overwrites shared memory from `at` on.
    public static This load<let Teams : int>(A matrix, int first, int at)
    {
        This result;
        result.matrix = matrix;
        result.row = first + teamIndex<U>() * Rows;
        if (!U.INDEPENDENT) return result;
        Transfer<U, Teams * Rows, Length, Teams * U.TEAM> transfer;
        transfer.fetch(matrix, first, 0);
        transfer.stash(at);
        GroupMemoryBarrierWithGroupSync();
        let own = Staged<U, Length, true>(at).from(teamIndex<U>() * Rows);
        if (U.LEAN)
        {
            result.at = own.at;
            return result;
        }
        [unroll] for (int i = 0; i < Rows / U.M; i++)
        {
            [unroll] for (int k = 0; k < Length / U.K; k++)
                result.held[i][k] = own.left(i * U.M, k * U.K);
        }
        GroupMemoryBarrierWithGroupSync();
        return result;
    }

    public U.Left left(int row, int depth)
    {
        if (U.INDEPENDENT && U.LEAN) return Staged<U, Length, true>(at).left(row, depth);
        if (U.INDEPENDENT) return held[row / U.M][depth / U.K];
        return U.gather(matrix, this.row + row, depth);
    }
}
