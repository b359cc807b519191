// Gives every element the maximum, or the sum, of its row.
U.Sum alongRows<U : IUnit, let Maximum : bool>(U.Sum fragment, int scratch)
{
    const int QUADS = U.N / 4;
    let totals = scratch + lineAt<U>(U.M, QUADS);
    U.sync();
    U.store(fragment, scratch, QUADS);
    U.sync();
    for (int quad = memberIndex<U>(); quad < U.M / 4; quad += U.TEAM)
    {
        float4 found;
        [unroll] for (int i = 0; i < 4; i++)
        {
            let line = scratch + lineAt<U>(4 * quad + i, QUADS);
            var v = asfloat(U.read(line));
            [unroll] for (int j = 1; j < QUADS; j++)
                v = Maximum ? max(v, asfloat(U.read(line + j))) : v + asfloat(U.read(line + j));
            found[i] = Maximum ? max(max(v.x, v.y), max(v.z, v.w)) : v.x + v.y + (v.z + v.w);
        }
        U.write(totals + quad, asuint(found));
    }
    U.sync();
    return U.spread<true>(totals);
}

// Head and Width are the sizes of a key and of a value, rounded up. A team has Scratch quads.
public struct Forward<
    U : IUnit, let Rows : int, let Teams : int, let Step : int, let Head : int, let Width : int,
    let Scratch : int>
{
    static const int COUNT = U.M * U.N / U.TEAM;
    // A row's reference may lag this many powers of two behind its maximum. Until one lags more, no
    // thread needs to know of another's scores.
    static const float SLACK = 8;
    static const float LOWEST = -3.4028235e38;

    // Moves each row's reference up to its maximum, and scales what was summed under the old one.
    static void raise<S : IScores>(
        Sums<U, Rows, Step> weights, inout Sums<U, Rows, U.N> references,
        inout Sums<U, Rows, U.N> totals, inout Sums<U, Rows, Width> results, int scratch)
    {
        [unroll] for (int i = 0; i < Rows / U.M; i++)
        {
            var peaks = references.fragments[i][0];
            [unroll] for (int j = 0; j < Step / U.N; j++)
            {
                [unroll] for (int e = 0; e < COUNT; e++)
                    peaks.set(e, max(peaks.get(e), weights.fragments[i][j].get(e)));
            }
            peaks = alongRows<U, true>(peaks, scratch);
            [unroll] for (int e = 0; e < COUNT; e++)
            {
                let lag = references.fragments[i][0].get(e) - peaks.get(e);
                let factor = exp2(lag * toBinary<S>());
                totals.fragments[i][0].set(e, totals.fragments[i][0].get(e) * factor);
                [unroll] for (int j = 0; j < Width / U.N; j++)
                    results.fragments[i][j].set(e, results.fragments[i][j].get(e) * factor);
            }
            references.fragments[i][0] = peaks;
        }
    }

    public static void run<
        S : IScores, Q : IMatrix, K : IMatrix, V : IMatrix, O : IOutput, L : IOutput, C : IOutput,
        P : IOutput>(
        S scores, Q query, K key, V value, O result, L logSum, C correction, P largest, int tile)
    {
        let first = tile * Teams * Rows;
        let queries = Resident<U, Q, Rows, Head>.load<Teams>(query, first, 0);
        Transfer<U, Step, Head, Teams * U.TEAM> keys;
        Transfer<U, Step, Width, Teams * U.TEAM> values;
        let keysAt = queries.size<Teams>();
        let valuesAt = keysAt + keys.size();
        let countingAt = valuesAt + values.size();
        let window = Window<U, S, Rows, Teams, Step, false>(scores, first, countingAt);
        let scratch = countingAt + window.COUNTING + teamIndex<U>() * Scratch;

        var results = Sums<U, Rows, Width>(0);
        var references = Sums<U, Rows, U.N>(LOWEST);
        var totals = Sums<U, Rows, U.N>(0);
        var peaks = Sums<U, Rows, U.N>(-INFINITY);
        var next = window.visibleFrom(0);
        let early = next < window.stop() ? next : 0;
        if (!U.LEAN)
        {
            keys.fetch(key, early, 0);
            values.fetch(value, early, 0);
        }
        var coming = window.summarise(early);
        for (int column = next; column < window.stop(); column = next)
        {
            let summary = coming;
            if (U.LEAN)
            {
                keys.fetch(key, column, 0);
                values.fetch(value, column, 0);
            }
            GroupMemoryBarrierWithGroupSync();
            keys.stash(keysAt);
            values.stash(valuesAt);
            GroupMemoryBarrierWithGroupSync();
            next = window.visibleFrom(column + Step);
            let ahead = next < window.stop() ? next : column;  // A needless load saves a branch.
            if (!U.LEAN)
            {
                keys.fetch(key, ahead, 0);
                values.fetch(value, ahead, 0);
            }
            coming = window.summarise(ahead);
            if (window.isHidden(column, summary)) continue;

            var weights = Sums<U, Rows, Step>(0);
            weights.add(queries, Staged<U, Head, true>(keysAt), Count<Head>());
            window.adjust(weights, column, summary);
            var lags = false;
            EACH_SCORE
            {
                let limit = references.fragments[i][0].get(e) + SLACK / toBinary<S>();
                let score = weights.fragments[i][j].get(e);
                lags |= score > limit;
                if (!(P is Unwanted)) peaks.fragments[i][0].set(e, max(peaks.fragments[i][0].get(e), score));
            }
            if (U.any(lags)) raise<S>(weights, references, totals, results, scratch);
            EACH_SCORE
            {
                let excess = weights.fragments[i][j].get(e) - references.fragments[i][0].get(e);
                let weight = exp2(excess * toBinary<S>());
                totals.fragments[i][0].set(e, totals.fragments[i][0].get(e) + weight);
                weights.fragments[i][j].set(e, weight * window.keep(column, i, j, e));
            }
            results.addWeighted(weights, Staged<U, Width, false>(valuesAt), scratch);
        }

        // A row that is wholly masked is zero, and its logSum gives it no weights in the backward.
        [unroll] for (int i = 0; i < Rows / U.M; i++)
        {
            if (!(P is Unwanted)) peaks.fragments[i][0] = alongRows<U, true>(peaks.fragments[i][0], scratch);
            let whole = alongRows<U, false>(totals.fragments[i][0], scratch);
            [unroll] for (int e = 0; e < COUNT; e++)
            {
                let total = whole.get(e);
                let reference = references.fragments[i][0].get(e);
                let logarithm = reference + log2(total) / toBinary<S>();
                references.fragments[i][0].set(e, total == 0 ? INFINITY : logarithm);
                let factor = total == 0 ? 0 : 1 / total;
                if (!(C is Unwanted))
                {
                    // Beside a large reference, rounding keeps little or none of log2(total).
                    // Weights from that logSum are right once they are multiplied by this.
                    let kept = exp2((logarithm - reference) * toBinary<S>());
                    totals.fragments[i][0].set(e, total == 0 ? 1 : kept * factor);
                }
                [unroll] for (int j = 0; j < Width / U.N; j++)
                    results.fragments[i][j].set(e, results.fragments[i][j].get(e) * factor);
            }
        }
        GroupMemoryBarrierWithGroupSync();
        results.emit(result, window.row, 0);
        GroupMemoryBarrierWithGroupSync();
        if (!(L is Unwanted)) references.emit(logSum, window.row, 0);
        if (!(C is Unwanted)) totals.emit(correction, window.row, 0);
        if (!(P is Unwanted)) peaks.emit(largest, window.row, 0);
    }
}
