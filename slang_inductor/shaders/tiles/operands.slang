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
    public int at;

    public __init(int at) { this.at = at; }

    int place(int outer, int depth)
    {
        let position = uint(Deep ? depth : outer);
        if (U.JOINED > 1) return at + Panels<QUADS>.place(Deep ? outer : depth, position / U.LANES);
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

    public static int size()
    {
        return U.JOINED > 1 ? Panels<QUADS>.size(Lines) : lineAt<U>(Lines, QUADS);
    }

    // The line, and the quad in it, that a thread moves in iteration `i`.
    static int2 share(int i)
    {
        let thread = uint(threadIndex());
        if (Threads % QUADS != 0)
            return int2((thread + i * Threads) / QUADS, (thread + i * Threads) % QUADS);
        var line = thread / QUADS;
        // Eight threads store at once. Lines of five quads share no bank if they are four apart.
        if (QUADS == 4 && U.PADDING == 4 && U.JOINED == 1 && Threads % 32 == 0)
            line = line & ~7u | (line & 1) << 2 | (line & 6) >> 1;
        return int2(line + i * Threads / QUADS, thread % QUADS);
    }

    static bool isInside(int i) { return (i + 1) * Threads <= Lines * QUADS || share(i).x < Lines; }

    static int place(int i)
    {
        if (U.JOINED > 1) return Panels<QUADS>.place(share(i).x, share(i).y);
        return lineAt<U>(share(i).x, QUADS) + share(i).y;
    }

    // In place of both calls, where the unit has two stages.
    public static void copy<A : IMatrix>(A matrix, int line, int at)
    {
#ifdef CUDA
        [unroll] for (int i = 0; i < EACH; i++)
        {
            if (isInside(i))
                matrix.copy(line + share(i).x, share(i).y * U.LANES, tileMemory() + at + place(i));
        }
#endif
    }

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
            if (isInside(i)) U.write(at + place(i), U.widen(bits[i]));
    }
}

// For the calling thread's own copies.
public void awaitCopies<U : IUnit>()
{
    if (U.STAGES > 1) awaitCudasCopies();
    if (U.JOINED > 1) publishToJoined();
}

void awaitCudasCopies() { __intrinsic_asm "await_copies()"; }
