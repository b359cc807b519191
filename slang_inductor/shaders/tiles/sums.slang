implementing tiles;

// A constant as an argument, so that the other generic arguments can be inferred.
public struct Count<let N : int> {}

// The fragments of both operands at one depth.
public struct Factors<U : IUnit, let Rows : int, let Columns : int>
{
    internal U.Left lefts[Rows / U.M];
    internal U.Right rights[Columns / U.N];

    [mutating] public void load<A : ILeft<U>, let Length : int, let Deep : bool>(
        A a, Staged<U, Length, Deep> b, int depth)
    {
        [unroll] for (int i = 0; i < Rows / U.M; i++) lefts[i] = a.left(i * U.M, depth);
        [unroll] for (int j = 0; j < Columns / U.N; j++) rights[j] = b.right(j * U.N, depth);
    }
}

// A team's Rows × Columns sums, in registers. Each `scratch` is shared memory of the team's own.
public struct Sums<U : IUnit, let Rows : int, let Columns : int> : ILeft<U>
{
    public static const int DOWN = Rows / U.M;
    public static const int ACROSS = Columns / U.N;
    // A slab is 32 columns if they divide the rest, and else one fragment.
    static const int WIDTH = 32 - (Columns % 32 + 31) / 32 * (32 - U.N);
    static const int ABREAST = Columns / WIDTH;
    public U.Sum fragments[DOWN][ACROSS];

    public __init(float value)
    {
        [unroll] for (int i = 0; i < DOWN; i++)
            [unroll] for (int j = 0; j < ACROSS; j++) fragments[i][j] = U.filled(value);
    }

    public U.Left left(int row, int depth) { return U.convert(fragments[row / U.M][depth / U.N]); }

    [mutating] public void add(Factors<U, Rows, Columns> factors)
    {
        [unroll] for (int j = 0; j < ACROSS; j++)
        {
            let right = factors.rights[j];
            [unroll] for (int i = 0; i < DOWN; i++)
                fragments[i][j] = U.multiplyAdd(factors.lefts[i], right, fragments[i][j]);
        }
    }

    [mutating] void step<A : ILeft<U>, let Length : int, let Deep : bool>(
        A a, Staged<U, Length, Deep> b, int depth)
    {
        if (!U.LEAN)
        {
            Factors<U, Rows, Columns> factors;
            factors.load(a, b, depth);
            add(factors);
            return;
        }
        U.Left lefts[DOWN];
        [unroll] for (int i = 0; i < DOWN; i++) lefts[i] = a.left(i * U.M, depth);
        [unroll] for (int j = 0; j < ACROSS; j++)
        {
            let right = b.right(j * U.N, depth);
            [unroll] for (int i = 0; i < DOWN; i++)
                fragments[i][j] = U.multiplyAdd(lefts[i], right, fragments[i][j]);
        }
    }

    // Adds a × b, where both are as deep as the last argument.
    [mutating] public void add<A : ILeft<U>, let Length : int, let Deep : bool, let Depth : int>(
        A a, Staged<U, Length, Deep> b, Count<Depth> depth)
    {
        if (U.LEAN)  // Unrolled, its loads and their addresses would all move to the top.
            [loop] for (int k = 0; k < Depth; k += U.K) step(a, b, k);
        else if (U.INDEPENDENT || Depth <= 4 * U.K)
            [unroll] for (int k = 0; k < Depth; k += U.K) step(a, b, k);
        else
            for (int k = 0; k < Depth; k += U.K) step(a, b, k);
    }

    // For joined teams, whose sums are one fragment high. They must settle before they are read.
    [mutating] public void addJoined<let Length : int>(Staged<U, Length, true> a, Staged<U, Length, true> b)
    {
        typealias Layout = Panels<Length / U.LANES>;
        let stride = Layout.place(U.N, 0);
        beginJoined(fragments);
        [unroll] for (int quad = 0; quad < Length / U.LANES; quad += U.K / U.LANES)
        {
            let right = Layout.describe(b.at, 0, quad);
            multiplyJoined(U.BFLOAT, fragments[0], Layout.describe(a.at, 0, quad), right, stride);
        }
        endJoined();
    }

    // Waits for all products that joined teams have started, or for all but the last.
    [mutating] public void settle(bool butLast = false)
    {
        if (U.JOINED > 1) awaitJoined(fragments, butLast);
    }

    // Adds a × b, where other sums are the left operand. These must then settle.
    [mutating] public void addWeighted<let Depth : int, let Length : int>(
        Sums<U, Rows, Depth> a, Staged<U, Length, false> b, int scratch)
    {
        if (U.JOINED > 1)
        {
            U.Left lefts[Depth / U.K];
            [unroll] for (int k = 0; k < Depth / U.K; k++) lefts[k] = a.left(0, k * U.K);
            beginJoined(fragments, lefts);
            [unroll] for (int k = 0; k < Depth / U.K; k++)
            {
                let right = Panels<Length / U.LANES>.describe(b.at, k * U.K, 0);
                multiplyJoined(U.BFLOAT, fragments[0], lefts[k], right, U.N);
            }
            endJoined();
        }
        else if (U.CONVERTS) add(a, b, Count<Depth>());
        else add(a.staged(scratch), b, Count<Depth>());
    }

    Staged<U, Columns, true> staged(int scratch)
    {
        const int QUADS = Columns / 4;
        U.sync();
        [unroll] for (int i = 0; i < DOWN; i++)
        {
            [unroll] for (int j = 0; j < ACROSS; j++)
                U.store(fragments[i][j], scratch + lineAt<U>(i * U.M, QUADS) + j * U.N / 4, QUADS);
        }
        U.sync();
        if (U.LANES == 4) return Staged<U, Columns, true>(scratch);
        let narrowed = scratch + lineAt<U>(Rows, QUADS);
        for (int n = memberIndex<U>(); n < Rows * Columns / 8; n += U.TEAM)
        {
            let row = n / (Columns / 8);
            let quad = n % (Columns / 8);
            let sums = readSums<U, 8>(scratch + lineAt<U>(row, QUADS), 8 * quad);
            U.write(narrowed + lineAt<U>(row, Columns / 8) + quad, U.narrow(sums));
        }
        U.sync();
        return Staged<U, Columns, true>(narrowed);
    }

    // Passes the sums through shared memory in slabs, so that neighbouring threads store
    // neighbours. No other team may still be using the start of that memory.
    public void emit<C : IOutput>(C output, int row, int column)
    {
        const uint PIECES = WIDTH / C.LANES;
        let at = teamIndex<U>() * lineAt<U>(U.M, WIDTH / 4);
        // A loop that stays rolled has the output's code once.
        for (int slab = 0; slab < DOWN * ABREAST; slab++)
        {
            U.sync();
            [unroll] for (int n = 0; n < DOWN * ABREAST; n++)
            {
                if (n != slab) continue;
                [unroll] for (int j = 0; j < WIDTH / U.N; j++)
                {
                    let fragment = fragments[n / ABREAST][n % ABREAST * WIDTH / U.N + j];
                    U.store(fragment, at + j * U.N / 4, WIDTH / 4);
                }
            }
            U.sync();
            let top = row + slab / ABREAST * U.M;
            let left = column + slab % ABREAST * WIDTH;
            for (uint first = 0; first < U.M * PIECES; first += U.TEAM)
            {
                let n = first + memberIndex<U>();
                let down = int(n / PIECES);
                let across = int(n % PIECES * C.LANES);
                if (U.M * PIECES % U.TEAM != 0 && down >= U.M) continue;
                let sums = readSums<U, C.LANES>(at + lineAt<U>(down, WIDTH / 4), across);
                output.store(top + down, left + across, sums);
            }
        }
    }
}

public float[8] readSums<U : IUnit, let Lanes : int>(int line, uint column)
{
    float sums[8];
    [unroll] for (int first = 0; first < Lanes; first += 4)
    {
        let quad = asfloat(U.read(line + int(column + first) / 4));
        [unroll] for (int lane = 0; lane < 4; lane++)
        {
            // An index that is no constant would put the quad in memory.
            let at = Lanes < 4 ? column + lane : lane;
            sums[first + lane] = (at & 2) == 0 ? ((at & 1) == 0 ? quad.x : quad.y) : (at & 1) == 0 ? quad.z : quad.w;
        }
    }
    return sums;
}
