// What turns the product of a query and a key into a weight, in one head.
public interface IScores
{
    static const bool CAUSAL;
    static const bool BIASED;
    static const bool DROPS;
    static const bool MODIFIES;
    // Whether `slope` also adds to the gradients of other tensors.
    static const bool CONTRIBUTES;

    int queries();
    int keys();
    float scale();
    float modified(int query, int key, float score) { return score; }
    // A score's gradient, from that of what `modified` made of it.
    float slope(int query, int key, float score, float gradient) { return gradient; }
    float bias(int query, int key);
    // Of the BLOCK × BLOCK biases around this one: how many are above -inf, plus ALTERED times how
    // many are not zero.
    int summary(int query, int key);
    // Dropout's factor.
    float keep(int query, int key);
    // In the backward: what the forward stored, and the product of the result and its gradient.
    float logSum(int query);
    float delta(int query);
}

static const int BLOCK = 32;
static const int ALTERED = 2048;
static const float LOG2_E = 1.4426950408889634;

// A score times this is in powers of two. A bias of -3e38 would overflow if it were scaled early.
float toBinary<S : IScores>() { return S.BIASED || S.MODIFIES ? LOG2_E : 1; }

// Which scores a team has in each step. Its rows are keys if OfKeys, and else queries.
struct Window<
    U : IUnit, S : IScores, let Rows : int, let Teams : int, let Step : int, let OfKeys : bool>
{
    static const int COUNT = U.M * U.N / U.TEAM;
    // Quads that hold 0, 1, 2, ... A fragment spread from them tells each element its place.
    static const int COUNTING = (U.M + U.N) / 4;
    // Teams that wait for each other must all branch alike.
    static const int SPAN = U.INDEPENDENT ? Rows : Teams * Rows;

    S scores;
    int first, row, counting;

    // `first` is the group's first row. A barrier must come before `adjust`.
    __init(S scores, int first, int counting)
    {
        this.scores = scores;
        this.first = first;
        this.counting = counting;
        row = first + teamIndex<U>() * Rows;
        for (int quad = threadIndex(); quad < COUNTING; quad += Teams * U.TEAM)
            U.write(counting + quad, asuint(float4(0, 1, 2, 3) + 4 * quad));
    }

    int rows() { return OfKeys ? scores.keys() : scores.queries(); }
    int columns() { return OfKeys ? scores.queries() : scores.keys(); }
    int start() { return S.CAUSAL && OfKeys ? first / Step * Step : 0; }
    int stop() { return S.CAUSAL && !OfKeys ? min(columns(), first + Teams * Rows) : columns(); }
    int top() { return U.INDEPENDENT ? row : first; }

    int summarise(int column) { return summarise(column, top(), SPAN); }

    // The first step from `column` on in which the mask leaves something to some team.
    int visibleFrom(int column)
    {
        while (S.BIASED && column < stop() && summarise(column, first, Teams * Rows) % ALTERED == 0)
            column += Step;
        return column;
    }

    [ForceInline] int summarise(int column, int from, int span)
    {
        if (!S.BIASED) return 1;
        var summary = 0;
        for (int i = 0; i < span; i += BLOCK)
        {
            [unroll] for (int j = 0; j < Step; j += BLOCK)
            {
                let down = from + i;
                let across = column + j;
                summary |= scores.summary(OfKeys ? across : down, OfKeys ? down : across);
            }
        }
        return summary;
    }

    bool isHidden(int column, int summary)
    {
        let isAhead = OfKeys ? top() >= column + Step : column >= top() + SPAN;
        return top() >= rows() || summary % ALTERED == 0 || (S.CAUSAL && isAhead);
    }

    bool isOpen(int column, int summary)
    {
        let isBehind = OfKeys ? top() + SPAN - 1 <= column : column + Step - 1 <= top();
        return column + Step <= columns() && summary < ALTERED && (!S.CAUSAL || isBehind);
    }

    // The query and the key of element e in the fragment (i, j).
    int2 locate(int column, int i, int j, int e)
    {
        let down = row + i * U.M + int(U.spread<true>(counting).get(e));
        let across = column + j * U.N + int(U.spread<false>(counting).get(e));
        return OfKeys ? int2(across, down) : int2(down, across);
    }

    // Turns products into scores: scales them, adds their biases and hides what is masked.
    void adjust(inout Sums<U, Rows, Step> products, int column, int summary)
    {
        let scale = scores.scale() * (S.BIASED || S.MODIFIES ? 1 : LOG2_E);
        EACH_SCORE
        {
            let score = products.fragments[i][j].get(e) * scale;
            let at = S.MODIFIES ? locate(column, i, j, e) : int2(0);
            products.fragments[i][j].set(e, scores.modified(at.x, at.y, score));
        }
        if (isOpen(column, summary)) return;
        EACH_SCORE
        {
            let at = locate(column, i, j, e);
            let inside = (OfKeys ? at.x : at.y) < columns() && (!S.CAUSAL || at.y <= at.x);
            var score = products.fragments[i][j].get(e);
            if (S.BIASED)
            {
                // What is modified need not be finite where it is masked.
                let bias = scores.bias(at.x, at.y);
                score = S.MODIFIES && bias == -INFINITY ? bias : score + bias;
            }
            products.fragments[i][j].set(e, inside ? score : -INFINITY);
        }
    }

    float slope(int column, int i, int j, int e, float product, float weight, float gradient)
    {
        if (!S.MODIFIES && !S.CONTRIBUTES) return gradient;
        if (weight == 0) return 0;
        let at = locate(column, i, j, e);
        return scores.slope(at.x, at.y, product * scores.scale(), gradient);
    }

    float keep(int column, int i, int j, int e)
    {
        if (!S.DROPS) return 1;
        let at = locate(column, i, j, e);
        return scores.keep(at.x, at.y);
    }
}
