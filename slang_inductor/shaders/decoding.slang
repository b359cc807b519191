// Attention for a few queries over one part of the keys, in plain arithmetic. The time is that of
// reading keys and values, so those that the mask hides are not read.
//
// A team of Team threads shares a key, and each thread has 16 bytes of it. A group has Teams teams,
// which each take Keys keys in a step. Near teams merge by shuffles, and the rest in shared memory.
module decoding;

import elements;
import group;
import launch;
import math;
import tiles;

public interface IMask
{
    int keys();
    float scale();
    // It is -inf outside the part.
    float bias(int query, int key);
}

#define EACH(name, count) [unroll] for (int name = 0; name < count; name++)

struct Board<let Count : int>
{
    static groupshared float numbers[Count];
}

// For each of Queries queries it gives the largest score, the sum of exp(score - largest), and the
// sum of the values under those weights.
public struct Decode<
    E : IElement, let Queries : int, let Team : int, let Teams : int, let Near : int,
    let Keys : int>
{
    static const int LANES = 16 / E.BYTES;
    static const int WIDTH = Team * LANES;
    static const int FAR = Teams / Near;
    static const float LOWEST = -3.4028235e38;

    static float lane(uint4 bits, int at)
    {
        return bit_cast<float>(E.decode(bits[at * E.BYTES / 4] >> at * E.BYTES % 4 * 8));
    }

    static float weightOf(float score, float peak) { return quick.exp(score - peak); }

    static float sumOverTeam(float own, int thread)
    {
        var sum = own;
        [unroll] for (int apart = 1; apart < Team && apart < SUBGROUP_SIZE; apart *= 2)
            sum += shuffle(sum, thread ^ apart);
        if (Team <= SUBGROUP_SIZE) return sum;
        typealias Sums = Board<Team * Teams / SUBGROUP_SIZE>;
        GroupMemoryBarrierWithGroupSync();
        if (thread % SUBGROUP_SIZE == 0) Sums.numbers[thread / SUBGROUP_SIZE] = sum;
        GroupMemoryBarrierWithGroupSync();
        sum = 0;
        EACH(i, Team / SUBGROUP_SIZE) sum += Sums.numbers[(thread & -Team) / SUBGROUP_SIZE + i];
        return sum;
    }

    public static void run<
        M : IMask, Q : IMatrix, K : IMatrix, V : IMatrix, O : IOutput, P : IOutput, T : IOutput>(
        M mask, Q query, K key, V value, O result, P largest, T total, int tile)
    {
        let thread = threadIndex();
        let position = int(uint(thread) % Team) * LANES;
        let team = int(uint(thread) / Team);
        let first = tile * Queries;
        uint4 queries[Queries];
        float peaks[Queries];
        float sums[Queries][LANES + 1] = {};  // The last is that of the weights.
        EACH(q, Queries)
        {
            queries[q] = query.load(first + q, position);
            peaks[q] = LOWEST;
        }

        for (int start = 0; start < mask.keys(); start += Teams * Keys)
        {
            float scores[Keys][Queries];
            uint4 keys[Keys], values[Keys];
            EACH(k, Keys) EACH(q, Queries)
                scores[k][q] = mask.bias(first + q, start + k * Teams + team);
            EACH(k, Keys)
            {
                var isSeen = false;
                EACH(q, Queries) isSeen |= scores[k][q] != -INFINITY;
                keys[k] = values[k] = uint4(0);
                if (isSeen)
                {
                    keys[k] = key.load(start + k * Teams + team, position);
                    values[k] = value.load(start + k * Teams + team, position);
                }
            }
            EACH(k, Keys) EACH(q, Queries)
            {
                var product = 0.0;
                EACH(i, LANES) product = math.fma(lane(queries[q], i), lane(keys[k], i), product);
                scores[k][q] = math.fma(sumOverTeam(product, thread), mask.scale(), scores[k][q]);
            }
            EACH(q, Queries)
            {
                let before = peaks[q];  // A NaN reaches the sums through its own weight.
                EACH(k, Keys) peaks[q] = max(peaks[q], scores[k][q]);
                [unroll] for (int apart = Team; apart < Team * Near; apart *= 2)
                    peaks[q] = max(peaks[q], shuffle(peaks[q], thread ^ apart));
                let kept = weightOf(before, peaks[q]);
                if (start > 0) EACH(i, LANES + 1) sums[q][i] *= kept;
                EACH(k, Keys)
                {
                    let weight = weightOf(scores[k][q], peaks[q]);
                    EACH(i, LANES) sums[q][i] = math.fma(weight, lane(values[k], i), sums[q][i]);
                    sums[q][LANES] += weight;
                }
            }
        }

        [unroll] for (int apart = Team; apart < Team * Near; apart *= 2)
            EACH(q, Queries) EACH(i, LANES + 1) sums[q][i] += shuffle(sums[q][i], thread ^ apart);
        // A line has a query's sums, its weights and its peak.
        typealias Lines = Board<FAR * Queries * (WIDTH + 2)>;
        if (Team > SUBGROUP_SIZE) GroupMemoryBarrierWithGroupSync();  // The two may be one board.
        if (uint(team) % Near == 0) EACH(q, Queries)
        {
            let line = (int(uint(team) / Near) * Queries + q) * (WIDTH + 2);
            EACH(i, LANES) Lines.numbers[line + position + i] = sums[q][i];
            if (position == 0)
            {
                Lines.numbers[line + WIDTH] = sums[q][LANES];
                Lines.numbers[line + WIDTH + 1] = peaks[q];
            }
        }
        GroupMemoryBarrierWithGroupSync();
        for (int at = thread; at < Queries * WIDTH; at += Team * Teams)
        {
            let q = int(uint(at) / WIDTH);
            let column = int(uint(at) % WIDTH);
            float peak[8] = { LOWEST }, weights[8] = {}, sum[8] = {};
            EACH(far, FAR)
                peak[0] = max(peak[0], Lines.numbers[(far * Queries + q + 1) * (WIDTH + 2) - 1]);
            EACH(far, FAR)
            {
                let line = (far * Queries + q) * (WIDTH + 2);
                let weight = weightOf(Lines.numbers[line + WIDTH + 1], peak[0]);
                sum[0] = math.fma(weight, Lines.numbers[line + column], sum[0]);
                weights[0] = math.fma(weight, Lines.numbers[line + WIDTH], weights[0]);
            }
            result.store(first + q, column, sum);
            largest.store(first + q, column, peak);
            total.store(first + q, column, weights);
        }
    }
}
