// How a kernel meets its launch: arguments, its place in the grid, and failed checks.
module launch;

#ifdef D3D12
import bound;
#endif

// CUDA passes the arguments by value. Elsewhere they lie in a table, which on Vulkan lets one
// recording serve many calls.
public struct Passed<Arguments>
{
#ifdef CUDA
    Arguments table;
    public Arguments get() { return table; }
#elif defined(D3D12)
    uint low;
    uint high;
    public Arguments get() { return Word<>(uint64_t(high) << 32 | low).load<Arguments>(); }
#else
    Arguments* table;
    public Arguments get() { return *table; }
#endif
}

// The arguments of up to N launches of one kernel, which then share a grid. N is a power of two.
public struct Batch<Arguments, let N : int>
{
    struct Table
    {
        uint64_t starts[N];  // Those that are not used lie past the grid.
        Arguments items[N];
    }

#ifdef D3D12
    uint low;
    uint high;

    Word<> at(int byte) { return Word<>(uint64_t(high) << 32 | low, byte); }
    public uint start(int item) { return at(8 * item).load<uint>(); }
    public Arguments get(int item) { return at(8 * N + sizeof(Arguments) * item).load<Arguments>(); }
#else
#ifdef CUDA
    Table table;
#else
    Table* table;
#endif

    [ForceInline] public uint start(int item) { return uint(table.starts[item]); }
    [ForceInline] public Arguments get(int item) { return table.items[item]; }
#endif

    [ForceInline] public int find(uint group)
    {
        var item = 0;
        [unroll] for (int jump = N / 2; jump > 0; jump /= 2)
            item += start(item + jump) <= group ? jump : 0;
        return item;
    }
}

// Graphics APIs allow only 65,535 groups along an axis, so longer grids are folded at this width.
static const uint GRID_WIDTH = 32768;

public uint groupIndex(uint3 id)
{
    __target_switch
    {
    case hlsl:
    case spirv: return id.y * GRID_WIDTH + id.x;
    default: return id.x;
    }
}

// Whether the group only fills up the last row of a folded grid.
public bool isSurplus(int64_t group, int64_t groups)
{
    __target_switch
    {
    case hlsl:
    case spirv: return group >= groups;
    default: return false;
    }
}

#ifdef D3D12
in uint indexInGroup : SV_GroupIndex;

// Direct3D does not number subgroups. A probe checks that each is a run of these.
public int threadIndex() { return int(indexInGroup); }
#else
// Numbers the threads so that each subgroup is a run. Vulkan does not promise that of its own
// numbering.
public int threadIndex()
{
    __target_switch
    {
    case cuda: __intrinsic_asm "int(threadIdx.x)";
    case cpp: return 0;
    case spirv:
#if SUBGROUP_SIZE > 1
        return spirv_asm {
            OpCapability GroupNonUniform;
            %subgroup:$$uint = OpLoad builtin(SubgroupId:uint);
            result:$$int = OpBitcast %subgroup
        } * SUBGROUP_SIZE + int(WaveGetLaneIndex());
#else
        return int(spirv_asm { result:$$uint = OpLoad builtin(LocalInvocationIndex:uint) });
#endif
    }
}
#endif

// For a kernel that CUDA may start before the one before it has ended. Until it has waited, it may
// only prefetch.
public void letNextStart() { __intrinsic_asm "let_next_start()"; }
public void awaitEarlier() { __intrinsic_asm "await_earlier()"; }

void failAssertion(NativeString message) { __intrinsic_asm "fail_assertion($0)"; }

// Where a kernel reports a failed check. On CUDA it asserts instead, as eager does.
public struct Status
{
#ifdef D3D12
    uint64_t word;

    public void fail(uint code, bool isIndexError) { Word<>(word).store(code); }
#else
    uint* word;

    public void fail(uint code, bool isIndexError)
    {
        __target_switch
        {
        case cuda: __intrinsic_asm "fail_check($2)";
        default: *word = code;
        }
    }
#endif

    // For an assertion. Only CUDA needs the message, since its host is not told the code.
    [ForceInline] public void refuse(uint code, NativeString message)
    {
#ifdef CUDA
        failAssertion(message);
#else
        fail(code, false);
#endif
    }
}
