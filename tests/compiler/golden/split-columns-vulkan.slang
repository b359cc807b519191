// 16x16 threads, 2 lanes along x, 8 steps, parts of 512
import elements;
import group;
import integer;
import launch;
import reductions;
import storage;

struct Arguments
{
    Input<Float32> in0;
    Output<Float32> scratch0;
}

[shader("compute")]
[numthreads(256, 1, 1)]
void slang_sum_part(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    var group = int(groupIndex(id));
    if (isSurplus(group, 256)) return;
    let thread = threadIndex();
    let xGroup = rem(group, 2);
    let part = quot(group, 2);
    let xThread = rem(int(thread), 16);
    let rThread = quot(int(thread), 16);
    let x = 32 * xGroup + 2 * xThread;

    Sum<float> sum_1[2];
    [unroll] for (int lane = 0; lane < 2; lane++) sum_1[lane] = Sum<float>.empty();
    {
        for (int iteration = 0; iteration < 4; iteration++)
        {
            Packet<Float32, 2> in0_0[8];
            [unroll] for (int step = 0; step < 8; step++)
            {
                let r = 128 * iteration + 8 * rThread + step;
                in0_0[step] = args.in0.loadWide<2>(32768 * part + 64 * r + x);
            }
            [unroll] for (int step = 0; step < 8; step++)
            {
                let r = 128 * iteration + 8 * rThread + step;
                [unroll] for (int lane = 0; lane < 2; lane++)
                {
                    sum_1[lane].add(in0_0[step][lane]);
                }
            }
        }
    }
    reduceAcross<Sum<float>, 2, 2, 256, 16, 16>(sum_1, thread);

    if (rThread == 0)
    {
        float result0[2];
        [unroll] for (int lane = 0; lane < 2; lane++)
        {
            result0[lane] = sum_1[lane].value;
        }
        args.scratch0.storeWide<2>(64 * part + x, result0);
    }
}

// 16x16 threads, 2 lanes along x, 8 steps, parts of 512
import elements;
import group;
import integer;
import launch;
import reductions;
import storage;

struct Arguments
{
    Input<Float32> scratch0;
    Output<Float32> out0;
}

[shader("compute")]
[numthreads(256, 1, 1)]
void slang_sum_merge(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    var group = int(groupIndex(id));
    if (isSurplus(group, 2)) return;
    let thread = threadIndex();
    let xGroup = group;
    let xThread = rem(int(thread), 32);
    let rThread = quot(int(thread), 32);
    let x = 32 * xGroup + xThread;

    var sum_1 = Sum<float>.empty();
    {
        for (int iteration = 0; iteration < 2; iteration++)
        {
            float scratch0_0[8];
            [unroll] for (int step = 0; step < 8; step++)
            {
                let r = 64 * iteration + 8 * rThread + step;
                scratch0_0[step] = args.scratch0.load(64 * r + x);
            }
            [unroll] for (int step = 0; step < 8; step++)
            {
                let r = 64 * iteration + 8 * rThread + step;
                sum_1.add(scratch0_0[step]);
            }
        }
    }
    Sum<float> sum_1_all[] = { sum_1 };
    reduceAcross<Sum<float>, 1, 1, 256, 32, 8>(sum_1_all, thread);

    if (rThread == 0)
    {
        args.out0.store(x, sum_1_all[0].value);
    }
}
