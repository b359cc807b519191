implementing layers;

// From In to Out columns, in whole fragments, of which LiveIn and LiveOut exist. Its weights are at
// At in each plane, with a line for each output. Its biases are floats, at Biases.
public struct Layer<
    P : IPlan, let In : int, let Out : int, let LiveIn : int, let LiveOut : int, let At : int,
    let Biases : int>
{
    public static void load<W : ISource, B : ISource>(W weights, B biases)
    {
        const int QUADS = In / P.U.LANES;
        for (int n = threadIndex(); n < Out * QUADS; n += P.TEAMS * P.U.TEAM)
        {
            let neighbours = loadQuad<P>(weights, n / QUADS, n % QUADS);
            writeQuad<P>(At + lineAt<P.U>(n / QUADS, QUADS) + n % QUADS, neighbours);
        }
        for (int n = threadIndex(); n < Out / 4; n += P.TEAMS * P.U.TEAM)
        {
            var four = Encoded();
            [unroll] for (int i = 0; i < 4; i += B.LANES) biases.load(0, 4 * n + i, i, four);
            let values = four.decoded<P.E>();
            P.U.write(Biases + n, asuint(float4(values[0], values[1], values[2], values[3])));
        }
    }

    static Rows<P, Out, LiveOut> biased()
    {
        Rows<P, Out, LiveOut> sums;
        [unroll] for (int j = 0; j < Out / P.U.N; j++)
            sums.fragments[j] = P.U.spread<false>(Biases + j * P.U.N / 4);
        return sums;
    }

    // The sums of the inputs that the team has stashed.
    public static Rows<P, Out, LiveOut> ofStashed()
    {
        var sums = biased();
        sums.add<true, In>(Lines<P>.inputs(), At, In);
        return sums;
    }

    public static Rows<P, Out, LiveOut> of(Rows<P, In, LiveIn> inputs)
    {
        if (!P.U.CONVERTS)
        {
            inputs.stash(Lines<P>.inputs());
            return ofStashed();
        }
        var sums = biased();
        [unroll] for (int k = 0; k < In / P.U.N; k++)
            sums.step<true>(Left<P>.of(inputs.fragments[k]), At, In, k * P.U.N);
        return sums;
    }

    // The inputs' gradient, from that of the sums, which the team has stashed.
    public static Rows<P, In, LiveIn> back()
    {
        Rows<P, In, LiveIn> gradient;
        [unroll] for (int j = 0; j < In / P.U.N; j++) gradient.fragments[j] = P.U.filled(0);
        gradient.add<false, Out>(Lines<P>.gradients(), At, In);
        return gradient;
    }
}

// A team's share of a layer's gradients, summed over the group's rows so far. The teams stand Down
// along the outputs, and the rest along the inputs. One that falls off the edge repeats the last
// fragment, and the outputs drop it.
public struct Learnt<P : IPlan, let In : int, let Out : int, let Down : int, let Biased : bool>
{
    static const int ABREAST = P.TEAMS / Down;
    static const int HEIGHT = (Out / P.U.M + Down - 1) / Down;
    static const int WIDTH = (In / P.U.N + ABREAST - 1) / ABREAST;
    P.U.Sum weights[HEIGHT][WIDTH];
    P.U.Sum biases[HEIGHT];

    static int output(int i) { return (teamIndex<P.U>() / ABREAST * HEIGHT + i) * P.U.M; }
    static int input(int j) { return (teamIndex<P.U>() % ABREAST * WIDTH + j) * P.U.N; }

    public __init()
    {
        [unroll] for (int i = 0; i < HEIGHT; i++)
        {
            biases[i] = P.U.filled(0);
            [unroll] for (int j = 0; j < WIDTH; j++) weights[i][j] = P.U.filled(0);
        }
    }

    [mutating] void step(int row, inout P.U.Sum totals[HEIGHT])
    {
        let gradients = Lines<P>.gradients();
        let inputs = Lines<P>.inputs();
        Left<P> lefts[HEIGHT];
        [unroll] for (int i = 0; i < HEIGHT; i++)
        {
            let column = Down * HEIGHT * P.U.M > Out ? min(output(i), Out - P.U.M) : output(i);
            lefts[i] = Left<P>.load<false>(gradients.place(row, column), gradients.length);
            if (Biased) totals[i] = addRows<P>(lefts[i], totals[i]);
        }
        [unroll] for (int j = 0; j < WIDTH; j++)
        {
            let column = ABREAST * WIDTH * P.U.N > In ? min(input(j), In - P.U.N) : input(j);
            let right = Right<P>.load<false>(inputs.place(row, column), inputs.length);
            [unroll] for (int i = 0; i < HEIGHT; i++)
                weights[i][j] = multiplyAdd<P>(lefts[i], right, weights[i][j]);
        }
    }

    // Adds the rows whose inputs and gradients the teams have stashed.
    [mutating] public void add()
    {
        P.U.Sum totals[HEIGHT];
        [unroll] for (int i = 0; i < HEIGHT; i++) totals[i] = P.U.filled(0);
        GroupMemoryBarrierWithGroupSync();
        [loop] for (int row = 0; row < P.TEAMS * P.U.M; row += P.U.K) step(row, totals);
        GroupMemoryBarrierWithGroupSync();
        [unroll] for (int i = 0; i < HEIGHT; i++)
        {
            // Sums that are known to be equal need only one register.
            let total = added<P>(biases[i], totals[i]);
            [unroll] for (int n = 0; n < Own<P>.SUMS; n++)
                biases[i].set(n, total.get(P.U.firstInRow(n)));
        }
    }

    public void store<W : IOutput, B : IOutput>(W ofWeights, B ofBiases)
    {
        [unroll] for (int i = 0; i < HEIGHT; i++)
        {
            if (Biased) emit<P>(biases[i], ofBiases, output(i), input(0));
            [unroll] for (int j = 0; j < WIDTH; j++)
                emit<P>(weights[i][j], ofWeights, output(i), input(j));
        }
    }
}
