// 1x256 threads, 8 lanes along r, 3 steps, peeled
import elements;
import group;
import integer;
import launch;
import reductions;
import storage;

struct Arguments
{
    Input<BFloat> in0;
    Output<BFloat> out0;
}

[shader("compute")]
[numthreads(256, 1, 1)]
void slang_amax(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    var group = int(groupIndex(id));
    if (isSurplus(group, 512)) return;
    let thread = threadIndex();
    let xGroup = group;
    let rThread = int(thread);
    const int xThread = 0;
    let x = xGroup + xThread;
    let head = integer.minimum(rem(-rem(5003 * x, 8) + 8, 8), 5003);
    let tail = head + (5003 - head & ~7);

    var max_1 = Maximum<float>.empty();
    float in0_0_end;
    {
        let r = rThread < head ? rThread : rThread - head + tail;
        if (r < 5003)
        {
            in0_0_end = args.in0.load(r + 5003 * x);
        }
    }
    Packet<BFloat, 8> in0_0[3];
    [unroll] for (int step = 0; step < 3; step++)
    {
        let r = head + 8 * rThread + 2048 * step;
        if (r < tail)
        {
            in0_0[step] = args.in0.loadWide<8>(r + 5003 * x);
        }
    }
    [unroll] for (int step = 0; step < 3; step++)
    {
        let r = head + 8 * rThread + 2048 * step;
        if (r < tail)
        {
            [unroll] for (int lane = 0; lane < 8; lane++)
            {
                max_1.add(in0_0[step][lane]);
            }
        }
    }
    {
        let r = rThread < head ? rThread : rThread - head + tail;
        if (r < 5003)
        {
            max_1.add(in0_0_end);
        }
    }
    Maximum<float> max_1_all[] = { max_1 };
    reduceAcross<Maximum<float>, 1, 1, 256, 1, 256>(max_1_all, thread);

    if (rThread == 0)
    {
        args.out0.store(x, max_1_all[0].value);
    }
}
