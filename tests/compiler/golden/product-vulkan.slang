// 32x32x64 tiles, 2x2 cooperative teams
import elements;
import launch;
import math;
import matmul;
import storage;
import tiles;

struct Arguments
{
    Input<BFloat> in0;
    Input<BFloat> in1;
    Output<BFloat> out0;
}

struct Left : IMatrix
{
    Arguments args;
    int batch;

    uint4 load(int row, int depth)
    {
        var bits = uint4(0);
        bits = args.in0.loadWide<8>(depth + 256 * row).bits();
        return bits;
    }
}

struct Right : IMatrix
{
    Arguments args;
    int batch;

    uint4 load(int depth, int column)
    {
        var bits = uint4(0);
        bits = args.in1.loadWide<8>(column + 384 * depth).bits();
        return bits;
    }
}

struct Result : IOutput
{
    Arguments args;
    int batch;
    static const int LANES = 8;

    void store(int row, int column, float sums[8])
    {
        float result0[8];
        [unroll] for (int lane = 0; lane < 8; lane++)
        {
            let exp_5 = quick.exp(sums[lane]);
            result0[lane] = exp_5;
        }
        args.out0.storeWide<8>(column + 384 * row, result0);
    }
}

typealias Unit = Cooperative<BFloat16, BFloat, 16, 16, 16, true, false, 640>;

[shader("compute")]
[numthreads(128, 1, 1)]
void slang_mm_exp(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    let group = groupIndex(id);
    if (isSurplus(group, 192)) return;
    let tile = int(group % uint(192));
    let batch = int(group / uint(192) % uint(1));
    Product<Unit, 32, 32, 64, 2, 2, 1, 0>.run(
        Left(args, batch), Right(args, batch), Result(args, batch), tileOf(tile, uint(16), uint(12)), int(0), int(256));
}
