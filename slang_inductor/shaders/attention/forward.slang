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
            var peaks = U.filled(LOWEST);
            [unroll] for (int e = 0; e < COUNT; e++)
            {
                var peak = references.fragments[i][0].get(U.firstInRow(e));
                [unroll] for (int j = 0; j < Step / U.N; j++) peak = max(peak, weights.fragments[i][j].get(e));
                peaks.set(e, peak);
            }
            peaks = U.alongRows(peaks, true, scratch);
            [unroll] for (int e = 0; e < COUNT; e++)
            {
                let lag = references.fragments[i][0].get(U.firstInRow(e)) - peaks.get(U.firstInRow(e));
                let factor = exp2(lag * toBinary<S>());
                if (e == U.firstInRow(e)) totals.fragments[i][0].set(e, totals.fragments[i][0].get(e) * factor);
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
        let queries = Resident<U, Q, Rows, Head, Teams>(query, first, 0);
        var keys = Passing<U, K, V, Step, Head, Width, Teams * U.TEAM>(key, value, queries.size());
        let countingAt = queries.size() + keys.size();
        var window = Window<U, S, Rows, Teams, Step, false>(scores, first, countingAt);
        let scratch = countingAt + window.COUNTING + teamIndex<U>() * Scratch;

        var results = Sums<U, Rows, Width>(0);
        var references = Sums<U, Rows, U.N>(LOWEST);
        var totals = Sums<U, Rows, U.N>(0);
        var peaks = Sums<U, Rows, U.N>(-INFINITY);
        var next = window.visibleFrom(0);
        keys.request(next.column, window.stop());
        while (next.column < window.stop())
        {
            let step = next;
            next = window.visibleFrom(step.column + Step);
            keys.receive(step.column);
            GroupMemoryBarrierWithGroupSync();
            keys.request(next.column, window.stop());

            var weights = queries.times<Step>(keys.stagedFirsts<true>());
            weights.settle();
            window.adjust(weights, step);
            var lags = false;
            EACH_SCORE
            {
                let own = U.firstInRow(e);
                let score = weights.fragments[i][j].get(e);
                lags |= score > references.fragments[i][0].get(own) + SLACK / toBinary<S>();
                if (!(P is Unwanted)) peaks.fragments[i][0].set(own, max(peaks.fragments[i][0].get(own), score));
            }
            if (U.any(lags)) raise<S>(weights, references, totals, results, scratch);
            EACH_SCORE
            {
                let own = U.firstInRow(e);
                let excess = weights.fragments[i][j].get(e) - references.fragments[i][0].get(own);
                let weight = exp2(excess * toBinary<S>());
                totals.fragments[i][0].set(own, totals.fragments[i][0].get(own) + weight);
                weights.fragments[i][j].set(e, weight * window.keep(step.column, i, j, e));
            }
            results.addWeighted(weights, keys.stagedSeconds<false>(), scratch);
            results.settle();
        }

        // The logSum of an empty row makes its weights in the backward zero, or NaN, like its result.
        [unroll] for (int i = 0; i < Rows / U.M; i++)
        {
            if (!(P is Unwanted)) peaks.fragments[i][0] = U.alongRows(peaks.fragments[i][0], true, scratch);
            let whole = U.alongRows(totals.fragments[i][0], false, scratch);
            var factors = U.filled(0);
            [unroll] for (int e = 0; e < COUNT; e++)
            {
                if (e == U.firstInRow(e))  // Only the first column's statistics are stored.
                {
                    let total = whole.get(e);
                    let reference = references.fragments[i][0].get(e);
                    let logarithm = reference + log2(total) / toBinary<S>();
                    references.fragments[i][0].set(e, total == 0 ? INFINITY + scores.empty() : logarithm);
                    factors.set(e, total == 0 ? scores.empty() : 1 / total);
                    // Beside a large reference, rounding keeps little or none of log2(total).
                    // Weights from that logSum are right once they are multiplied by this.
                    let kept = exp2((logarithm - reference) * toBinary<S>());
                    totals.fragments[i][0].set(e, total == 0 ? 1 : kept * factors.get(e));
                }
                let factor = factors.get(U.firstInRow(e));
                [unroll] for (int j = 0; j < Width / U.N; j++)
                    results.fragments[i][j].set(e, results.fragments[i][j].get(e) * factor);
            }
        }
        keys.finish();
        results.emit(result, window.row, 0);
        GroupMemoryBarrierWithGroupSync();
        if (!(L is Unwanted)) references.emit(logSum, window.row, 0);
        if (!(C is Unwanted)) totals.emit(correction, window.row, 0);
        if (!(P is Unwanted)) peaks.emit(largest, window.row, 0);
    }
}
