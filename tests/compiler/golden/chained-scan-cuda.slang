// 1x256 threads, 4 lanes along r, 8 steps, chained
import elements;
import launch;
import storage;

struct Arguments
{
    Output<UInt64> scratch0;
}

[shader("compute")]
[numthreads(256, 1, 1)]
void slang_cumsum_clear(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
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

    {
        let r = 512 * iteration + 2 * rThread;
        uint64_t result0[2];
        [unroll] for (int lane = 0; lane < 2; lane++)
        {
            result0[lane] = 0ull;
        }
        args.scratch0.storeWide<2>(r, result0);
    }
}

// 1x256 threads, 4 lanes along r, 8 steps, chained
import chain;
import elements;
import group;
import launch;
import storage;

struct Arguments
{
    Stream<Float32> in0;
    Output<Float32> out0;
    Output<UInt64> scratch0;
}

struct Scan1 : IMergeable
{
    float field0;
    This of(int thread) { return { shuffle(field0, thread) }; }
    This merge(This later)
    {
        let add2 = this.field0 + later.field0;
        return Scan1(add2);
    }
}

[shader("compute")]
[numthreads(256, 1, 1)]
void slang_cumsum(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    var group = int(groupIndex(id));
    if (isSurplus(group, 512)) return;
    let thread = threadIndex();
    let iteration = group;
    const int xGroup = 0;
    let rThread = int(thread);
    const int xThread = 0;
    let x = xGroup + xThread;

    Scan1 carry_1 = {};
    {
        Packet<Float32, 4> in0_0[8];
        [unroll] for (int step = 0; step < 8; step++)
        {
            let r = 8192 * iteration + 4 * rThread + 1024 * step;
            in0_0[step] = args.in0.loadWide<4>(r);
        }
        Scan1 scan_1[8][4] = {};
        [unroll] for (int step = 0; step < 8; step++)
        {
            let r = 8192 * iteration + 4 * rThread + 1024 * step;
            [unroll] for (int lane = 0; lane < 4; lane++)
            {
                scan_1[step][lane] = Scan1(in0_0[step][lane]);
            }
        }
        [unroll] for (int step = 0; step < 8; step++)
        {
            let r = 8192 * iteration + 4 * rThread + 1024 * step;
            scanAcross<Scan1, 256, 256, 4>(scan_1[step], carry_1, r == 8192 * iteration + 4 * rThread, thread);
        }
        let before_1 = lookBack(args.scratch0, 512 * x, iteration, carry_1, thread);
        if (iteration > 0)
        {
            [unroll] for (int step = 0; step < 8; step++)
            {
                let r = 8192 * iteration + 4 * rThread + 1024 * step;
                [unroll] for (int lane = 0; lane < 4; lane++)
                {
                    scan_1[step][lane] = before_1.merge(scan_1[step][lane]);
                }
            }
        }
        [unroll] for (int step = 0; step < 8; step++)
        {
            let r = 8192 * iteration + 4 * rThread + 1024 * step;
            float result0[4];
            [unroll] for (int lane = 0; lane < 4; lane++)
            {
                result0[lane] = scan_1[step][lane].field0;
            }
            args.out0.storeWide<4>(r, result0);
        }
    }
}
