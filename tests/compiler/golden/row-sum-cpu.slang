// 1x1 threads, 32 lanes along r, 1 steps
import elements;
import integer;
import launch;
import reductions;
import storage;

struct Arguments
{
    Input<Float32> in0;
    Output<Float32> out0;
}

[shader("compute")]
[numthreads(1, 1, 1)]
void slang_mul_sum(uniform Passed<Arguments> passed, uint3 id : SV_GroupID)
{
    let args = passed.get();
    var group = int(groupIndex(id));
    if (isSurplus(group, 64)) return;
    let thread = threadIndex();
    let xGroup = group;
    const int rThread = 0;
    const int xThread = 0;
    let x = xGroup + xThread;

    Sum<float> sum_2[32];
    [unroll] for (int lane = 0; lane < 32; lane++) sum_2[lane] = Sum<float>.empty();
    {
        for (int iteration = 0; iteration < 32; iteration++)
        {
            {
                let r = 32 * iteration + 32 * rThread;
                if (r < 1000)
                {
                    for (int lane = 0, lanes = int(integer.minimum<int>(32, 1000 - r)); lane < lanes; lane++)
                    {
                        let in0_0 = args.in0.load((r + lane) + 1000 * x);
                        let mul_1 = in0_0 * in0_0;
                        sum_2[lane].add(mul_1);
                    }
                }
            }
        }
    }
    [unroll] for (int lane = 1; lane < 32; lane++) sum_2[0] = sum_2[0].merge(sum_2[lane]);

    args.out0.store(x, sum_2[0].value);
}
