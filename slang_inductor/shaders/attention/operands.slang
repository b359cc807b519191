// A team's Rows of a left operand, for use with many right ones. Cooperative fragments stay in
// registers, or in shared memory if the unit is lean or joined. Plain ones would fit in neither, and
// are read again through the cache.
struct Resident<U : IUnit, A : IMatrix, let Rows : int, let Length : int, let Teams : int> : ILeft<U>
{
    typealias Tile = Transfer<U, Teams * Rows, Length, Teams * U.TEAM>;
    static const bool STAYS = U.INDEPENDENT && U.LEAN || U.JOINED > 1;

    U.Left held[Rows / U.M][Length / U.K];
    A matrix;
    int row, at;

    // The shared memory that it goes on using.
    static int size() { return STAYS ? Tile.size() : 0; }

    // All Teams take part, whose rows start at `first`. It overwrites shared memory from `at` on,
    // and is ready when the first step has arrived.
    __init(A matrix, int first, int at)
    {
        this.matrix = matrix;
        let own = Staged<U, Length, true>(at).from(leadingTeam<U>() * Rows);
        this.at = own.at;
        row = first + teamIndex<U>() * Rows;
        if (!U.INDEPENDENT) return;
        if (STAYS && U.STAGES > 1)
        {
            Tile.copy(matrix, first, at);
            return;
        }
        Tile tile;
        tile.fetch(matrix, first, 0);
        tile.stash(at);
        if (STAYS) return;
        GroupMemoryBarrierWithGroupSync();
        [unroll] for (int i = 0; i < Rows / U.M; i++)
        {
            [unroll] for (int k = 0; k < Length / U.K; k++) held[i][k] = own.left(i * U.M, k * U.K);
        }
        GroupMemoryBarrierWithGroupSync();
    }

    U.Left left(int row, int depth)
    {
        if (STAYS) return Staged<U, Length, true>(at).left(row, depth);
        if (U.INDEPENDENT) return held[row / U.M][depth / U.K];
        return U.gather(matrix, this.row + row, depth);
    }

    // Starts its product with each of Step lines. The sums must then settle.
    Sums<U, Rows, Step> times<let Step : int>(Staged<U, Length, true> lines)
    {
        var sums = Sums<U, Rows, Step>(0);
        if (U.JOINED > 1) sums.addJoined(Staged<U, Length, true>(at), lines);
        else sums.add(this, lines, Count<Length>());
        return sums;
    }
}

// The other side's two operands, which pass through shared memory in steps. While the teams work on
// one step the next is on its way, to registers or to a second stage. A lean unit does not look ahead.
struct Passing<
    U : IUnit, A : IMatrix, B : IMatrix, let Step : int, let Head : int, let Width : int,
    let Threads : int>
{
    typealias Firsts = Transfer<U, Step, Head, Threads>;
    typealias Seconds = Transfer<U, Step, Width, Threads>;

    A first;
    B second;
    int at, stage;
    Firsts firsts;
    Seconds seconds;

    __init(A first, B second, int at)
    {
        this.first = first;
        this.second = second;
        this.at = at;
        stage = 0;
    }

    static int size() { return U.STAGES * (Firsts.size() + Seconds.size()); }
    int firstsAt(int stage) { return at + stage * Firsts.size(); }
    int secondsAt(int stage) { return firstsAt(U.STAGES) + stage * Seconds.size(); }

    Staged<U, Head, Deep> stagedFirsts<let Deep : bool>()
    {
        return Staged<U, Head, Deep>(firstsAt(stage));
    }

    Staged<U, Width, Deep> stagedSeconds<let Deep : bool>()
    {
        return Staged<U, Width, Deep>(secondsAt(stage));
    }

    [mutating] void fetch(int line)
    {
        firsts.fetch(first, line, 0);
        seconds.fetch(second, line, 0);
    }

    [mutating] void request(int line, int stop)
    {
        if (U.STAGES == 1)
        {
            if (!U.LEAN) fetch(line < stop ? line : 0);  // A needless load saves a branch.
        }
        else if (line < stop)
        {
            Firsts.copy(first, line, firstsAt(stage ^ 1));
            Seconds.copy(second, line, secondsAt(stage ^ 1));
        }
    }

    // No team uses `stage` after this, and all may after the next barrier.
    [mutating] void receive(int line)
    {
        if (U.STAGES > 1)
        {
            stage ^= 1;
            awaitCopies<U>();
            return;
        }
        if (U.LEAN) fetch(line);
        GroupMemoryBarrierWithGroupSync();
        firsts.stash(firstsAt(0));
        seconds.stash(secondsAt(0));
    }

    // Frees all shared memory, even if no step ever arrived.
    static void finish()
    {
        awaitCopies<U>();
        GroupMemoryBarrierWithGroupSync();
    }
}
