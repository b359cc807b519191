// What turns the product of a query and a key into a weight, in one head.
public interface IScores
{
    static const bool CAUSAL;
    static const bool BIASED;
    // Whether a bias may be other than 0 and -inf.
    static const bool ADDS;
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
    // The result of a row whose scores are all -inf: zero or NaN.
    float empty() { return 0; }
    // The share of weights that are dropped, and the head's own random number.
    float dropout() { return 0; }
    int64_t seed() { return 0; }
    // In the backward: what the forward stored, and the product of the result and its gradient.
    float logSum(int query);
    float delta(int query);
}

static const int BLOCK = 32;
static const int ALTERED = 2048;
static const float LOG2_E = 1.4426950408889634;

// A score times this is in powers of two. A bias of -3e38 would overflow if it were scaled early.
float toBinary<S : IScores>() { return S.ADDS || S.MODIFIES ? LOG2_E : 1; }

// The subgroup's lanes for which it holds, of the first 32.
uint lanesWhere(bool condition)
{
    __target_switch
    {
    case cuda: __intrinsic_asm "__ballot_sync(0xffffffff, $0)";
    default: return SUBGROUP_SIZE > 1 ? WaveActiveBallot(condition).x : uint(condition);
    }
}

int lowestOne(uint word)
{
    __target_switch
    {
    case cuda: __intrinsic_asm "(__ffs($0) - 1)";
    default: return int(firstbitlow(word));
    }
}

struct Sight
{
    int column;
    // Whether none of the group's scores in this step is masked or biased.
    bool isOpen;
}

// Which scores a team has in each step. Its rows are keys if OfKeys, and else queries.
struct Window<
    U : IUnit, S : IScores, let Rows : int, let Teams : int, let Step : int, let OfKeys : bool>
{
    static const int COUNT = U.M * U.N / U.TEAM;
    // Quads that count from ZERO. A fragment spread from them tells each element its place.
    static const int COUNTING = (U.M + U.N) / 4;
    // The bits of a float that is normal, and so is loaded unchanged.
    static const int ZERO = 0x40000000;
    static const int SPAN = Teams * Rows;
    static const int SURVEYED = SUBGROUP_SIZE < 32 ? SUBGROUP_SIZE : 32;

    S scores;
    int first, row, counting;
    int64_t seed;
    // With a bit for each of SURVEYED steps from a column on: whether the mask leaves something to
    // the group, and whether it alters any score.
    int surveyedFrom;
    uint visible, altered;

    // `first` is the group's first row. A barrier must come before `adjust`.
    __init(S scores, int first, int counting)
    {
        this.scores = scores;
        this.first = first;
        this.counting = counting;
        row = first + teamIndex<U>() * Rows;
        seed = scores.seed();
        surveyedFrom = -SURVEYED * Step;
        for (int quad = threadIndex(); quad < COUNTING; quad += Teams * U.TEAM)
        {
            let number = uint(ZERO + 4 * quad);
            U.write(counting + quad, uint4(number, number + 1, number + 2, number + 3));
        }
    }

    int rows() { return OfKeys ? scores.keys() : scores.queries(); }
    int columns() { return OfKeys ? scores.queries() : scores.keys(); }
    int start() { return S.CAUSAL && OfKeys ? first / Step * Step : 0; }
    int stop() { return S.CAUSAL && !OfKeys ? min(columns(), first + SPAN) : columns(); }
    int orFirst(Sight step) { return step.column < stop() ? step.column : 0; }

    // The first step from `column` on in which the mask leaves something to the group.
    [mutating] Sight visibleFrom(int column)
    {
        var bit = 0u;
        while (S.BIASED && column < stop())
        {
            if (column >= surveyedFrom + SURVEYED * Step) survey(column);
            let passed = uint(column - surveyedFrom) / Step;
            let found = visible >> passed << passed;
            column = surveyedFrom + (found != 0 ? lowestOne(found) : SURVEYED) * Step;
            bit = found & 0 - found;
            if (found != 0) break;
        }
        let isBehind = OfKeys ? first + SPAN - 1 <= column : column + Step - 1 <= first;
        let isAltered = S.BIASED && (altered & bit) != 0;
        return { column, column + Step <= columns() && !isAltered && (!S.CAUSAL || isBehind) };
    }

    // Each lane looks at one step, so that many cost one wait for memory.
    [mutating] void survey(int from)
    {
        let column = from + int(uint(threadIndex()) % SURVEYED) * Step;
        var summary = 0;
        for (int i = 0; i < SPAN && column < stop(); i += BLOCK)
        {
            [unroll] for (int j = 0; j < Step; j += BLOCK)
            {
                let down = first + i;
                let across = column + j;
                summary |= scores.summary(OfKeys ? across : down, OfKeys ? down : across);
            }
        }
        surveyedFrom = from;
        visible = lanesWhere(summary % ALTERED != 0);
        altered = lanesWhere(summary >= ALTERED);
    }

    // The query and the key of element e in the fragment (i, j).
    int2 locate(int column, int i, int j, int e)
    {
        let down = row + i * U.M + asint(U.spread<true>(counting).get(e)) - ZERO;
        let across = column + j * U.N + asint(U.spread<false>(counting).get(e)) - ZERO;
        return OfKeys ? int2(across, down) : int2(down, across);
    }

    // Turns products into scores: scales them, adds their biases and hides what is masked.
    void adjust(inout Sums<U, Rows, Step> products, Sight step)
    {
        let column = step.column;
        let scale = scores.scale() * (S.ADDS || S.MODIFIES ? 1 : LOG2_E);
        EACH_SCORE
        {
            let score = products.fragments[i][j].get(e) * scale;
            let at = S.MODIFIES ? locate(column, i, j, e) : int2(0);
            products.fragments[i][j].set(e, scores.modified(at.x, at.y, score));
        }
        if (step.isOpen) return;
        EACH_SCORE
        {
            let at = locate(column, i, j, e);
            let inside = (OfKeys ? at.x : at.y) < columns() && (!S.CAUSAL || at.y <= at.x);
            var score = products.fragments[i][j].get(e);
            if (S.BIASED)
            {
                // A score need not be finite where it is masked.
                let bias = scores.bias(at.x, at.y);
                score = bias == -INFINITY ? bias : score + bias;
            }
            products.fragments[i][j].set(e, inside ? score : -INFINITY);
        }
    }

    float slope(int column, int i, int j, int e, float product, float weight, float gradient)
    {
        if (!S.MODIFIES && !S.CONTRIBUTES) return gradient;
        if (S.CONTRIBUTES && weight == 0) return 0;
        let at = locate(column, i, j, e);
        let found = scores.slope(at.x, at.y, product * scores.scale(), gradient);
        return weight == 0 ? 0 : found;
    }

    // Dropout's factor. Philox would cost several times the score, so the place is only scrambled
    // by three multiplications, with half of the seed before each of the last two.
    float keep(int column, int i, int j, int e)
    {
        if (!S.DROPS) return 1;
        let at = locate(column, i, j, e);
        var bits = (uint(at.x) * uint(scores.keys()) + uint(at.y)) * 0x9E3779B9u + uint(seed);
        bits = (bits ^ bits >> 16) * 0xD2511F53u + uint(seed >> 32);
        bits = (bits ^ bits >> 15) * 0xCD9E8D57u;
        let share = scores.dropout();
        return share < 1 && bits >= uint(share * 0x1p32) ? 1 / (1 - share) : 0;
    }
}
