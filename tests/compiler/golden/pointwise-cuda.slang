// 1x128 threads, 8 lanes along r, 1 steps
import elements;
import launch;
import math;
import storage;

struct Arguments
{
    Stream<BFloat> in0;
    Output<BFloat> out0;
}

[shader("compute")]
[numthreads(128, 1, 1)]
void slang_sigmoid(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    var group = int(groupIndex(id));
    if (isSurplus(group, 1)) return;
    let thread = threadIndex();
    const int iteration = 0;
    const int xGroup = 0;
    let rThread = int(thread);
    const int xThread = 0;
    let x = xGroup + xThread;

    Packet<BFloat, 8> in0_0;
    {
        let r = 1024 * iteration + 8 * rThread;
        in0_0 = args.in0.loadWide<8>(r);
    }
    {
        let r = 1024 * iteration + 8 * rThread;
        float result0[8];
        [unroll] for (int lane = 0; lane < 8; lane++)
        {
            let sigmoid_1 = quick.sigmoid(in0_0[lane]);
            result0[lane] = sigmoid_1;
        }
        args.out0.storeWide<8>(r, result0);
    }
}

// 1x256 threads, 8 lanes along r, 2 steps
import elements;
import integer;
import launch;
import storage;

struct Arguments
{
    Stream<BFloat> in0;
    Input<BFloat> in1;
    Output<BFloat> out0;
}

[shader("compute")]
[numthreads(256, 1, 1)]
void slang_mul(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    var group = int(groupIndex(id));
    if (isSurplus(group, 1024)) return;
    group = 1023 - group;
    let thread = threadIndex();
    let iteration = group;
    const int xGroup = 0;
    let rThread = int(thread);
    const int xThread = 0;
    let x = xGroup + xThread;

    {
        Packet<BFloat, 8> in0_0[2];
        Packet<BFloat, 8> in1_1[2];
        [unroll] for (int step = 0; step < 2; step++)
        {
            let r = 4096 * iteration + 8 * rThread + 2048 * step;
            in0_0[step] = args.in0.loadWide<8>(r);
            in1_1[step] = args.in1.loadWide<8>(rem(r, 1024));
        }
        [unroll] for (int step = 0; step < 2; step++)
        {
            let r = 4096 * iteration + 8 * rThread + 2048 * step;
            float result0[8];
            [unroll] for (int lane = 0; lane < 8; lane++)
            {
                let mul_2 = in0_0[step][lane] * in1_1[step][lane];
                result0[lane] = mul_2;
            }
            args.out0.storeWide<8>(r, result0);
        }
    }
}
