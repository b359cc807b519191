// 1x1024 threads, 8 lanes along r, 8 steps, in clusters of 4
import elements;
import group;
import integer;
import launch;
import reductions;
import storage;

struct Arguments
{
    Stream<BFloat> in0;
    Output<BFloat> out0;
}

[shader("compute")]
[numthreads(256, 1, 1)]
void slang_amax_sub(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    var group = int(groupIndex(id));
    if (isSurplus(group, 1024)) return;
    let thread = threadIndex();
    let rank = rem(group, 4);
    let xGroup = quot(group, 4);
    let rThread = int(thread + rank * 256);
    const int xThread = 0;
    let x = xGroup + xThread;

    var max_1 = Maximum<float>.empty();
    Packet<BFloat, 8> in0_0[8];
    [unroll] for (int step = 0; step < 8; step++)
    {
        let r = 8 * rThread + 8192 * step;
        in0_0[step] = args.in0.loadWide<8>(r + 65536 * x);
    }
    [unroll] for (int step = 0; step < 8; step++)
    {
        let r = 8 * rThread + 8192 * step;
        [unroll] for (int lane = 0; lane < 8; lane++)
        {
            max_1.add(in0_0[step][lane]);
        }
    }
    Maximum<float> max_1_all[] = { max_1 };
    reduceAcross<Maximum<float>, 1, 1, 256, 1, 256>(max_1_all, thread);
    reduceAcrossCluster<Maximum<float>, 1, 4>(max_1_all, thread, int(rank));

    [unroll] for (int step = 0; step < 8; step++)
    {
        let r = 8 * rThread + 8192 * step;
        float result0[8];
        [unroll] for (int lane = 0; lane < 8; lane++)
        {
            let sub_3 = minus(in0_0[step][lane], max_1_all[0].value);
            result0[lane] = sub_3;
        }
        args.out0.storeWide<8>(r + 65536 * x, result0);
    }
}
