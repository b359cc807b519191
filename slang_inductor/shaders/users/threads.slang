// Where a thread is in a launch, and what stands in for waves and barriers on the CPU.
implementing users;

#ifdef CUDA
[__readNone] public uint3 si_cudaThreadIdx() { return cudaThreadIdx(); }
[__readNone] public uint3 si_cudaBlockIdx() { return cudaBlockIdx(); }
[__readNone] public uint3 si_cudaBlockDim() { return cudaBlockDim(); }
#else
static uint3 threadInBlock;
static uint3 blockInGrid;
static uint3 blockSize;

[__NoSideEffect] public uint3 si_cudaThreadIdx() { return threadInBlock; }
[__NoSideEffect] public uint3 si_cudaBlockIdx() { return blockInGrid; }
[__NoSideEffect] public uint3 si_cudaBlockDim() { return blockSize; }

uint3 digits(uint flat, uint3 size)
{
    return uint3(flat % size.x, flat / size.x % size.y, flat / size.x / size.y);
}

// Here launches have one dimension, and each thread works out its three.
public void placeThread_(uint thread, uint3 block, uint group, uint3 grid)
{
    threadInBlock = digits(thread, block);
    blockInGrid = digits(group, grid);
    blockSize = block;
}
#endif

// Names that start with `si_cpu_` replace a built-in on the CPU only. There a wave has one lane.
#ifdef CPU
public uint si_cpu_WaveGetLaneCount() { return 1; }
public uint si_cpu_WaveGetLaneIndex() { return 0; }
public bool si_cpu_WaveIsFirstLane() { return true; }
public bool si_cpu_WaveActiveAnyTrue(bool condition) { return condition; }
public bool si_cpu_WaveActiveAllTrue(bool condition) { return condition; }
public uint si_cpu_WaveActiveCountBits(bool bit) { return uint(bit); }
public uint si_cpu_WavePrefixCountBits(bool bit) { return 0; }
public uint4 si_cpu_WaveActiveBallot(bool bit) { return uint4(uint(bit), 0, 0, 0); }
public bool si_cpu_WaveActiveAllEqual<T>(T value) { return true; }
public T si_cpu_WaveActiveSum<T>(T value) { return value; }
public T si_cpu_WaveActiveProduct<T>(T value) { return value; }
public T si_cpu_WaveActiveMin<T>(T value) { return value; }
public T si_cpu_WaveActiveMax<T>(T value) { return value; }
public T si_cpu_WaveActiveBitAnd<T>(T value) { return value; }
public T si_cpu_WaveActiveBitOr<T>(T value) { return value; }
public T si_cpu_WaveActiveBitXor<T>(T value) { return value; }
public T si_cpu_WaveReadLaneFirst<T>(T value) { return value; }
public T si_cpu_WaveReadLaneAt<T>(T value, int lane) { return value; }
public T si_cpu_WaveBroadcastLaneAt<T>(T value, int lane) { return value; }
public T si_cpu_WaveShuffle<T>(T value, int lane) { return value; }
public T si_cpu_WavePrefixSum<T : IArithmetic>(T value) { return T(0); }
public T si_cpu_WavePrefixProduct<T : IArithmetic>(T value) { return T(1); }

// `toolchain/fibers.h` has these two.
public bool takeThread_(uint count, out uint thread) { __intrinsic_asm "fibers::take_thread($0, $1)"; }
#define BARRIER(name) public void name() { __intrinsic_asm "fibers::wait_at_barrier()"; }

BARRIER(si_cpu_GroupMemoryBarrierWithGroupSync)
BARRIER(si_cpu_DeviceMemoryBarrierWithGroupSync)
BARRIER(si_cpu_AllMemoryBarrierWithGroupSync)
#endif
