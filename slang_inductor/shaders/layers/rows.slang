implementing layers;

// The group's rows in shared memory: a layer's input, or else the gradient of its sums.
public struct Lines<P : IPlan>
{
    internal int at, length;

    __init(int at, int length)
    {
        this.at = at;
        this.length = length;
    }

    public static This inputs() { return This(P.INPUTS, P.INPUT_LENGTH); }
    public static This gradients() { return This(P.GRADIENTS, P.GRADIENT_LENGTH); }

    // Among the rows of the whole group, and among the team's own.
    internal int place(int row, int column) { return placeIn<P>(at, length, row, column); }
    internal int own(int row, int column) { return place(ownRow<P>(row), column); }
}

// A team's rows on their way from a source. The loads are in flight between the two calls.
public struct Fetched<P : IPlan, let Width : int>
{
    static const int QUADS = Width / P.U.LANES;
    static const int EACH = (P.U.M * QUADS + P.U.TEAM - 1) / P.U.TEAM;
    Encoded quads[EACH];

    // The row, and the quad in it, that a thread moves in iteration `i`.
    static int2 share(int i)
    {
        let n = uint(i * P.U.TEAM + memberIndex<P.U>());
        return int2(n / QUADS, n % QUADS);
    }

    static bool isInside(int i) { return (i + 1) * P.U.TEAM <= P.U.M * QUADS || share(i).x < P.U.M; }

    [mutating] public void fetch<S : ISource>(S source, int row)
    {
        [unroll] for (int i = 0; i < EACH; i++)
            if (isInside(i)) quads[i] = loadQuad<P>(source, row + share(i).x, share(i).y);
    }

    public void stash(Lines<P> lines)
    {
        P.U.sync();
        [unroll] for (int i = 0; i < EACH; i++)
            if (isInside(i)) writeQuad<P>(lines.own(share(i).x, share(i).y * P.U.LANES), quads[i]);
        P.U.sync();
    }
}

// A team's rows in registers. Of their columns, the first Live exist.
public struct Rows<P : IPlan, let Width : int, let Live : int>
{
    internal static const int ACROSS = Width / P.U.N;
    internal P.U.Sum fragments[ACROSS];

    // Zeroes the padding, of which an activation may have made anything. So many `rows` exist.
    [mutating] void trim(int rows)
    {
        [unroll] for (int j = 0; j < ACROSS; j++)
        {
            if (P.RAGGED) fragments[j] = below<true>(fragments[j], rows);
            if ((j + 1) * P.U.N > Live) fragments[j] = below<false>(fragments[j], Live - j * P.U.N);
        }
    }

    static P.U.Sum below<let ByRow : bool>(P.U.Sum sum, int limit)
    {
        var result = sum;
        let places = P.U.spread<ByRow>(P.RAMP);
        [unroll] for (int n = 0; n < Own<P>.SUMS; n++)
            result.set(n, places.get(n) < float(limit) ? sum.get(n) : 0);
        return result;
    }

    public Kept<P, Width, Live> kept() { return Kept<P, Width, Live>(this); }

    public This activated<A : IActivation>(A activation, int rows)
    {
        var result = this;
        [unroll] for (int j = 0; j < ACROSS; j++)
        {
            [unroll] for (int n = 0; n < Own<P>.SUMS; n++)
                result.fragments[j].set(n, activation.of(fragments[j].get(n)));
        }
        result.trim(rows);
        return result;
    }

    // The gradient of these sums, from that of their activations.
    public This sloped<A : IActivation>(A activation, This gradient, int rows)
    {
        var result = this;
        [unroll] for (int j = 0; j < ACROSS; j++)
        {
            let given = gradient.fragments[j];
            [unroll] for (int n = 0; n < Own<P>.SUMS; n++)
                result.fragments[j].set(n, activation.slope(fragments[j].get(n), given.get(n)));
        }
        result.trim(rows);
        return result;
    }

    public void stash(Lines<P> lines)
    {
        P.U.sync();
        [unroll] for (int j = 0; j < ACROSS; j++)
            put<P>(fragments[j], lines.own(0, j * P.U.N), lines.length);
        P.U.sync();
    }

    public void store<C : IOutput>(C output, int row)
    {
        [unroll] for (int j = 0; j < ACROSS; j++)
            if (j * P.U.N < Live) emit<P>(fragments[j], output, row, j * P.U.N);
    }

    // One step of a product, whose right operand starts at `at` and has lines of `length`.
    [mutating] internal void step<let Deep : bool>(Left<P> left, int at, int length, int depth)
    {
        [unroll] for (int j = 0; j < ACROSS; j++)
        {
            let place = placeIn<P>(at, length, Deep ? j * P.U.N : depth, Deep ? depth : j * P.U.N);
            fragments[j] = multiplyAdd<P>(left, Right<P>.load<Deep>(place, length), fragments[j]);
        }
    }

    // A whole product, whose left operand is in the team's lines.
    [mutating] internal void add<let Deep : bool, let Depth : int>(Lines<P> lines, int at, int length)
    {
        if (P.U.CONVERTS)
        {
            [unroll] for (int k = 0; k < Depth; k += P.U.K)
                step<Deep>(Left<P>.load<true>(lines.own(0, k), lines.length), at, length, k);
        }
        else
        {
            [loop] for (int k = 0; k < Depth; k += P.U.K)
                step<Deep>(Left<P>.load<true>(lines.own(0, k), lines.length), at, length, k);
        }
    }
}

// Sums that wait for the backward. Those of 16-bit layers are rounded, and wait in pairs.
public struct Kept<P : IPlan, let Width : int, let Live : int>
{
    static const int EACH = Own<P>.SUMS;
    Packet<P.E, EACH> packets[Width / P.U.N];

    public __init(Rows<P, Width, Live> sums)
    {
        [unroll] for (int j = 0; j < Width / P.U.N; j++)
        {
            P.E.Value values[EACH];
            [unroll] for (int n = 0; n < EACH; n++)
                values[n] = bit_cast<P.E.Value>(sums.fragments[j].get(n));
            packets[j] = pack<P.E, EACH>(values);
        }
    }

    public Rows<P, Width, Live> sums()
    {
        Rows<P, Width, Live> result;
        [unroll] for (int j = 0; j < Width / P.U.N; j++)
        {
            result.fragments[j] = P.U.filled(0);
            [unroll] for (int n = 0; n < EACH; n++)
                result.fragments[j].set(n, bit_cast<float>(packets[j][n]));
        }
        return result;
    }
}
