// 16x16 threads, 4 lanes along x, 8 steps, staged
import elements;
import group;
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
void slang_add(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    var group = int(groupIndex(id));
    if (isSurplus(group, 256)) return;
    group = 255 - group;
    let thread = threadIndex();
    let xGroup = rem(group, 32);
    let iteration = quot(group, 32);
    let xThread = rem(int(thread), 16);
    let rThread = quot(int(thread), 16);
    let x = 64 * xGroup + 4 * xThread;

    {
        Packet<BFloat, 8> in1_1_t[4];
        [unroll] for (int lane = 0; lane < 4; lane++)
        {
            let x = 16 * lane + 64 * xGroup + int(thread / 16);
            let r = 128 * iteration + int(thread % 16 * 8);
            in1_1_t[lane] = args.in1.loadWide<8>(r + 1024 * x, x < 2048 && r < 1024);
        }
        turnAcross<Packet<BFloat, 8>, 4, 16, 16>(in1_1_t, thread);
        Packet<BFloat, 4> in0_0[8];
        [unroll] for (int step = 0; step < 8; step++)
        {
            let r = 128 * iteration + 8 * rThread + step;
            in0_0[step] = args.in0.loadWide<4>(2048 * r + x);
        }
        [unroll] for (int step = 0; step < 8; step++)
        {
            let r = 128 * iteration + 8 * rThread + step;
            float result0[4];
            [unroll] for (int lane = 0; lane < 4; lane++)
            {
                let add_2 = in0_0[step][lane] + in1_1_t[lane][step];
                result0[lane] = add_2;
            }
            args.out0.storeWide<4>(2048 * r + x, result0);
        }
    }
}
