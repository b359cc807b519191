// 64x64 tiles, 4x1 cooperative teams
import attention;
import elements;
import launch;
import storage;
import tiles;

struct Arguments
{
    Input<BFloat> in0;
    Input<BFloat> in1;
    Input<BFloat> in2;
    Output<BFloat> out0;
}

struct Scores : IScores
{
    Arguments args;
    int batch;
    static const bool CAUSAL = false;
    static const bool BIASED = false;
    static const bool ADDS = false;
    static const bool DROPS = false;
    static const bool MODIFIES = false;
    static const bool CONTRIBUTES = false;

    int queries()
    {
        return int(256);
    }

    int keys()
    {
        return int(256);
    }

    float scale()
    {
        return 0.125f;
    }

    float bias(int query, int key)
    {
        return 0;
    }

    int summary(int query, int key)
    {
        return 0;
    }

    float logSum(int query)
    {
        return INFINITY;
    }

    float delta(int query)
    {
        return 0;
    }
}

struct Query : IMatrix
{
    Arguments args;
    int batch;

    uint4 load(int query, int depth)
    {
        var bits = uint4(0);
        bits = args.in0.loadWide<8>(16384 * batch + depth + 64 * query).bits();
        return bits;
    }
}

struct Key : IMatrix
{
    Arguments args;
    int batch;

    uint4 load(int key, int depth)
    {
        var bits = uint4(0);
        bits = args.in1.loadWide<8>(16384 * batch + depth + 64 * key).bits();
        return bits;
    }
}

struct Value : IMatrix
{
    Arguments args;
    int batch;

    uint4 load(int key, int width)
    {
        var bits = uint4(0);
        bits = args.in2.loadWide<8>(16384 * batch + 64 * key + width).bits();
        return bits;
    }
}

struct Result : IOutput
{
    Arguments args;
    int batch;
    static const int LANES = 8;

    void store(int query, int width, float sums[8])
    {
        float result0[8];
        [unroll] for (int lane = 0; lane < 8; lane++)
        {
            result0[lane] = sums[lane];
        }
        args.out0.storeWide<8>(16384 * batch + 64 * query + width, result0);
    }
}

typealias Unit = Cooperative<BFloat16, BFloat, 16, 16, 16, true, false, 1528>;

[shader("compute")]
[numthreads(128, 1, 1)]
void slang_attention(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    let group = groupIndex(id);
    if (isSurplus(group, 32)) return;
    let tile = int(group % uint(4));
    let batch = int(group / uint(4) % uint(8));
    Forward<Unit, 16, 4, 64, 64, 64, 84>.run(
        Scores(args, batch), Query(args, batch), Key(args, batch), Value(args, batch), Result(args, batch), Unwanted(), Unwanted(), Unwanted(), int(3) - tile);
}
