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
        let firsts = Resident<U, A, Rows, Head>.load<Teams>(ownFirst, top, 0);
        let seconds = Resident<U, B, Rows, Width>.load<Teams>(ownSecond, top, firsts.size<Teams>());
        Transfer<U, Step, Head, THREADS> otherFirsts;
        Transfer<U, Step, Width, THREADS> otherSeconds;
        Statistics<U, QUERIES, THREADS> statistics;
        let firstsAt = firsts.size<Teams>() + seconds.size<Teams>();
        let secondsAt = firstsAt + otherFirsts.size();
        let statisticsAt = secondsAt + otherSeconds.size();
        let countingAt = statisticsAt + QUERIES / 2;
        let window = Window<U, S, Rows, Teams, Step, OfKeys == 1>(scores, top, countingAt);
        let scratch = countingAt + window.COUNTING + teamIndex<U>() * Scratch;

        var firstSums = Sums<U, Rows, Head>(0);
        var secondSums = Sums<U, Rows, Width>(0);
        var next = window.visibleFrom(window.start());
        let early = next < window.stop() ? next : 0;
        if (!U.LEAN)
        {
            otherFirsts.fetch(otherFirst, early, 0);
            otherSeconds.fetch(otherSecond, early, 0);
        }
        if (!(U.LEAN && OF_KEYS)) statistics.fetch(scores, OF_KEYS ? early : top);
        if (!OF_KEYS) statistics.stash(statisticsAt);
        var coming = window.summarise(early);
        for (int column = next; column < window.stop(); column = next)
        {
            let summary = coming;
            if (U.LEAN)
            {
                otherFirsts.fetch(otherFirst, column, 0);
                otherSeconds.fetch(otherSecond, column, 0);
                if (OF_KEYS) statistics.fetch(scores, column);
            }
            GroupMemoryBarrierWithGroupSync();
            otherFirsts.stash(firstsAt);
            otherSeconds.stash(secondsAt);
            if (OF_KEYS) statistics.stash(statisticsAt);
            GroupMemoryBarrierWithGroupSync();
            next = window.visibleFrom(column + Step);
            let ahead = next < window.stop() ? next : column;
            if (!U.LEAN)
            {
                otherFirsts.fetch(otherFirst, ahead, 0);
                otherSeconds.fetch(otherSecond, ahead, 0);
                if (OF_KEYS) statistics.fetch(scores, ahead);
            }
            coming = window.summarise(ahead);
            if (window.isHidden(column, summary)) continue;

            var weights = Sums<U, Rows, Step>(0);
            var slopes = Sums<U, Rows, Step>(0);
            weights.add(firsts, Staged<U, Head, true>(firstsAt), Count<Head>());
            let products = weights;
            if (S.CONTRIBUTES || !(F is Unwanted))
                slopes.add(seconds, Staged<U, Width, true>(secondsAt), Count<Width>());
            window.adjust(weights, column, summary);
            [unroll] for (int i = 0; i < Rows / U.M; i++)
            [unroll] for (int j = 0; j < Step / U.N; j++)
            {
                let at = statisticsAt + (OF_KEYS ? j * U.N : window.row - top + i * U.M) / 4;
                let logSums = U.spread<OfKeys == 0>(at);
                let deltas = U.spread<OfKeys == 0>(at + QUERIES / 4);
                [unroll] for (int e = 0; e < COUNT; e++)
                {
                    let score = weights.fragments[i][j].get(e);
                    let weight = exp2((score - logSums.get(e)) * toBinary<S>());
                    let keep = window.keep(column, i, j, e);
                    let slope = slopes.fragments[i][j].get(e) * keep - deltas.get(e);
                    let product = products.fragments[i][j].get(e);
                    slopes.fragments[i][j].set(
                        e, window.slope(column, i, j, e, product, weight, weight * slope));
                    weights.fragments[i][j].set(e, weight * keep);
                }
            }
            if (!(G is Unwanted)) secondSums.addWeighted(weights, Staged<U, Width, false>(secondsAt), scratch);
            if (!(F is Unwanted)) firstSums.addWeighted(slopes, Staged<U, Head, false>(firstsAt), scratch);
        }

        GroupMemoryBarrierWithGroupSync();
        if (!(F is Unwanted)) firstSums.emit(firstGradient, window.row, 0);
        GroupMemoryBarrierWithGroupSync();
        if (!(G is Unwanted)) secondSums.emit(secondGradient, window.row, 0);
    }
}
