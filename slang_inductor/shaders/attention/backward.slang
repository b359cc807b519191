// The logSum and the delta of Count queries, on their way to shared memory.
struct Statistics<U : IUnit, let Count : int, let Threads : int>
{
    static const int QUADS = Count / 4;
    static const int EACH = (QUADS + Threads - 1) / Threads;
    float4 logSums[EACH];
    float4 deltas[EACH];

    [mutating] void fetch<S : IScores>(S scores, int first)
    {
        [unroll] for (int i = 0; i < EACH; i++)
        {
            let quad = i * Threads + threadIndex();
            if (quad >= QUADS) continue;
            [unroll] for (int lane = 0; lane < 4; lane++)
            {
                logSums[i][lane] = scores.logSum(first + 4 * quad + lane);
                deltas[i][lane] = scores.delta(first + 4 * quad + lane);
            }
        }
    }

    void stash(int at)
    {
        [unroll] for (int i = 0; i < EACH; i++)
        {
            let quad = i * Threads + threadIndex();
            if (quad >= QUADS) continue;
            U.write(at + quad, asuint(logSums[i]));
            U.write(at + QUADS + quad, asuint(deltas[i]));
        }
    }
}

// The two sides mirror each other. A side has a `first` operand, of size Head, and a `second`:
//
//               first    second                gradients
//     queries   query    result's gradient     of the query
//     keys      key      value                 of both
//
// The gradient of the first operand still lacks the scale.
public struct Backward<
    U : IUnit, let Rows : int, let Teams : int, let Step : int, let Head : int, let Width : int,
    let Scratch : int, let OfKeys : int>
{
    static const int COUNT = U.M * U.N / U.TEAM;
    static const int THREADS = Teams * U.TEAM;
    static const int QUERIES = OfKeys * Step + (1 - OfKeys) * Teams * Rows;

    public static void run<
        S : IScores, A : IMatrix, B : IMatrix, C : IMatrix, D : IMatrix, F : IOutput, G : IOutput>(
        S scores, A ownFirst, B ownSecond, C otherFirst, D otherSecond, F firstGradient,
        G secondGradient, int tile)
    {
        const bool OF_KEYS = OfKeys == 1;
        let top = tile * Teams * Rows;
        let firsts = Resident<U, A, Rows, Head, Teams>(ownFirst, top, 0);
        let seconds = Resident<U, B, Rows, Width, Teams>(ownSecond, top, firsts.size());
        let othersAt = firsts.size() + seconds.size();
        var others = Passing<U, C, D, Step, Head, Width, THREADS>(otherFirst, otherSecond, othersAt);
        Statistics<U, QUERIES, THREADS> statistics;
        let statisticsAt = othersAt + others.size();
        let countingAt = statisticsAt + U.STAGES * QUERIES / 2;
        var window = Window<U, S, Rows, Teams, Step, OfKeys == 1>(scores, top, countingAt);
        let scratch = countingAt + window.COUNTING + teamIndex<U>() * Scratch;

        var firstSums = Sums<U, Rows, Head>(0);
        var secondSums = Sums<U, Rows, Width>(0);
        var next = window.visibleFrom(window.start());
        others.request(next.column, window.stop());
        if (!OF_KEYS || !U.LEAN) statistics.fetch(scores, OF_KEYS ? window.orFirst(next) : top);
        if (!OF_KEYS) statistics.stash(statisticsAt);
        while (next.column < window.stop())
        {
            let step = next;
            next = window.visibleFrom(step.column + Step);
            if (OF_KEYS && U.LEAN) statistics.fetch(scores, step.column);
            others.receive(step.column);
            let ownStatistics = statisticsAt + (OF_KEYS ? others.stage * QUERIES / 2 : (window.row - top) / 4);
            if (OF_KEYS) statistics.stash(ownStatistics);
            GroupMemoryBarrierWithGroupSync();
            others.request(next.column, window.stop());
            if (OF_KEYS && !U.LEAN) statistics.fetch(scores, window.orFirst(next));

            const bool SLOPES = S.CONTRIBUTES || !(F is Unwanted);
            var weights = firsts.times<Step>(others.stagedFirsts<true>());
            var slopes = Sums<U, Rows, Step>(0);
            if (SLOPES) slopes = seconds.times<Step>(others.stagedSeconds<true>());
            weights.settle(SLOPES);
            let products = weights;
            window.adjust(weights, step);
            [unroll] for (int i = 0; i < Rows / U.M; i++)
            [unroll] for (int j = 0; j < Step / U.N; j++)
            {
                let logSums = U.spread<OfKeys == 0>(ownStatistics + (OF_KEYS ? j * U.N : i * U.M) / 4);
                [unroll] for (int e = 0; e < COUNT; e++)
                {
                    let excess = weights.fragments[i][j].get(e) - logSums.get(e);
                    weights.fragments[i][j].set(e, exp2(excess * toBinary<S>()));
                }
            }
            slopes.settle();
            [unroll] for (int i = 0; i < Rows / U.M; i++)
            [unroll] for (int j = 0; j < Step / U.N; j++)
            {
                let deltas = U.spread<OfKeys == 0>(ownStatistics + (QUERIES + (OF_KEYS ? j * U.N : i * U.M)) / 4);
                [unroll] for (int e = 0; e < COUNT; e++)
                {
                    let weight = weights.fragments[i][j].get(e);
                    let keep = window.keep(step.column, i, j, e);
                    let slope = weight * (slopes.fragments[i][j].get(e) * keep - deltas.get(e));
                    let product = products.fragments[i][j].get(e);
                    slopes.fragments[i][j].set(e, window.slope(step.column, i, j, e, product, weight, slope));
                    weights.fragments[i][j].set(e, weight * keep);
                }
            }
            if (!(G is Unwanted)) secondSums.addWeighted(weights, others.stagedSeconds<false>(), scratch);
            if (!(F is Unwanted)) firstSums.addWeighted(slopes, others.stagedFirsts<false>(), scratch);
            if (!(G is Unwanted)) secondSums.settle();
            if (!(F is Unwanted)) firstSums.settle();
        }

        others.finish();
        if (!(F is Unwanted)) firstSums.emit(firstGradient, window.row, 0);
        GroupMemoryBarrierWithGroupSync();
        if (!(G is Unwanted)) secondSums.emit(secondGradient, window.row, 0);
    }
}
