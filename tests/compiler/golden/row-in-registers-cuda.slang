// 4x32 threads, 8 lanes along r, 3 steps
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
[numthreads(128, 1, 1)]
void slang_amax_sub(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    var group = int(groupIndex(id));
    if (isSurplus(group, 2048)) return;
    let thread = threadIndex();
    let xGroup = group;
    let rThread = rem(int(thread), 32);
    let xThread = quot(int(thread), 32);
    let x = 4 * xGroup + xThread;

    var max_1 = Maximum<float>.empty();
    Packet<BFloat, 8> in0_0[3];
    [unroll] for (int step = 0; step < 3; step++)
    {
        let r = 8 * rThread + 256 * step;
        in0_0[step] = args.in0.loadWide<8>(r + 768 * x);
    }
    [unroll] for (int step = 0; step < 3; step++)
    {
        let r = 8 * rThread + 256 * step;
        [unroll] for (int lane = 0; lane < 8; lane++)
        {
            max_1.add(in0_0[step][lane]);
        }
    }
    Maximum<float> max_1_all[] = { max_1 };
    reduceAcross<Maximum<float>, 1, 1, 128, 1, 32>(max_1_all, thread);

    [unroll] for (int step = 0; step < 3; step++)
    {
        let r = 8 * rThread + 256 * step;
        float result0[8];
        [unroll] for (int lane = 0; lane < 8; lane++)
        {
            let sub_3 = minus(in0_0[step][lane], max_1_all[0].value);
            result0[lane] = sub_3;
        }
        args.out0.storeWide<8>(r + 768 * x, result0);
    }
}
