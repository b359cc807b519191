// 1x256 threads, 8 lanes along r, 1 steps
import elements;
import integer;
import launch;
import storage;

struct Arguments
{
    Input<Int64> in0;
    Input<BFloat> in1;
    Output<BFloat> out0;
    Status status;
}

[shader("compute")]
[numthreads(256, 1, 1)]
void slang_index(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    var group = int(groupIndex(id));
    if (isSurplus(group, 8)) return;
    group = 7 - group;
    let thread = threadIndex();
    let iteration = group;
    const int xGroup = 0;
    let rThread = int(thread);
    const int xThread = 0;
    let x = xGroup + xThread;

    {
        int64_t in0_0;
        Packet<BFloat, 8> in1_10;
        {
            let r = 2048 * iteration + 8 * rThread;
            in0_0 = args.in0.load(quot(r, 256));
            let lt_3 = in0_0 < 0ll;
            let add_4 = integer.add(in0_0, 100ll);
            let where_5 = lt_3 ? add_4 : in0_0;
            let cast_6 = uint64_t(where_5);
            let lt_8 = cast_6 < 100ull;
            let where_9 = lt_8 ? where_5 : 0ll;
            in1_10 = args.in1.loadWide<8>(256 * int(where_9) + rem(r, 256), lt_8);
        }
        {
            let r = 2048 * iteration + 8 * rThread;
            let lt_3 = in0_0 < 0ll;
            let add_4 = integer.add(in0_0, 100ll);
            let where_5 = lt_3 ? add_4 : in0_0;
            let cast_6 = uint64_t(where_5);
            let lt_8 = cast_6 < 100ull;
            if (!lt_8) args.status.fail(1, true);
            float result0[8];
            [unroll] for (int lane = 0; lane < 8; lane++)
            {
                result0[lane] = in1_10[lane];
            }
            args.out0.storeWide<8>(r, result0);
        }
    }
}
