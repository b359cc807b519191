// Adds to floats that many threads add to, such as the gradient of a weight.
//
// A subgroup whose lanes all add to one place sums first. A small tensor is then summed again in
// the group's shared memory: `functions/entries.py` gives it an address there, and at the group's
// end adds what has gathered to the tensor itself.
implementing users;

#include "pointee.slang"

public extern static const bool SUMS_IN_GROUPS_ = false;

// `functions/entries.py` has the same number.
static const uint GROUP_SUMS = 4096;
static const uint64_t IN_GROUP = 1ull << 63;

#if defined(VULKAN) || defined(D3D12)  // Few devices add floats in shared memory.
groupshared uint groupSums[GROUP_SUMS];

void setGroupSum(uint slot, float value) { groupSums[slot] = asuint(value); }
float groupSum(uint slot) { return asfloat(groupSums[slot]); }

void addInGroup(uint slot, float value)
{
#ifdef D3D12
    // vkd3d cannot compare and exchange here. A thread takes the sum out, and puts a new one in.
    // What another has put there in between becomes its next term.
    for (var term = asuint(value); term != 0;)
    {
        uint taken;
        InterlockedExchange(groupSums[slot], 0u, taken);
        InterlockedExchange(groupSums[slot], asuint(asfloat(taken) + asfloat(term)), term);
    }
#else
    for (var seen = groupSums[slot];;)
    {
        uint found;
        InterlockedCompareExchange(groupSums[slot], seen, asuint(asfloat(seen) + value), found);
        if (found == seen) return;
        seen = found;
    }
#endif
}
#else
groupshared float groupSums[GROUP_SUMS];

void setGroupSum(uint slot, float value) { groupSums[slot] = value; }
float groupSum(uint slot) { return groupSums[slot]; }

#ifdef CUDA
void addInGroup(uint slot, float value) { InterlockedAdd(groupSums[slot], value); }
#else
void addInGroup(uint slot, float value) { groupSums[slot] += value; }
#endif
#endif

#if defined(CUDA)
uint activeLanes() { __intrinsic_asm "__activemask()"; }
uint64_t ofFirstLane(uint64_t place) { __intrinsic_asm "__shfl_sync(0xffffffff, $0, 0)"; }
bool inAllLanes(bool condition) { __intrinsic_asm "__all_sync(0xffffffff, $0)"; }
float ofOtherLane(float x, int distance) { __intrinsic_asm "__shfl_xor_sync(0xffffffff, $0, $1)"; }

bool isFirstLane()
{
    __intrinsic_asm "([] { uint n; asm(\"mov.u32 %0, %%laneid;\" : \"=r\"(n)); return n == 0; }())";
}

bool lanesAgree(uint64_t place)
{
    if (activeLanes() != 0xffffffff) return false;
    return inAllLanes(place == ofFirstLane(place));
}

float sumOfLanes(float value)
{
    [ForceUnroll] for (int distance = 1; distance < 32; distance *= 2)
        value += ofOtherLane(value, distance);
    return value;
}
#elif SUBGROUP_SIZE > 1 && !defined(ANALYSIS)
// A device with subgroups is known to have ballots and shuffles, but not arithmetic or votes.
bool isFirstLane() { return WaveIsFirstLane(); }

float sumOfLanes(float value)
{
    for (uint distance = 1; distance < WaveGetLaneCount(); distance *= 2)
        value += WaveShuffle(value, WaveGetLaneIndex() ^ distance);
    return value;
}

bool lanesAgree(uint64_t place)
{
    let words = uint2(uint(place), uint(place >> 32));
    return WaveActiveCountBits(all(words == WaveReadLaneFirst(words))) == WaveGetLaneCount();
}
#else
bool isFirstLane() { return true; }
float sumOfLanes(float value) { return value; }
bool lanesAgree(uint64_t place) { return false; }
#endif

// The place 0 stands for nowhere. `toolchain/safe_cpp.py` keeps this from being inlined.
public void accumulate_(uint64_t place, float value)
{
    var sum = value;
    if (lanesAgree(place))
    {
        sum = sumOfLanes(value);
        if (!isFirstLane()) return;
    }
    if (place == 0) return;
    if (SUMS_IN_GROUPS_ && place >= IN_GROUP) addInGroup(uint(place) / 4, sum);
    else update<float, Update.Add>(place, sum);
}

// For numbers of any type. Only floats are summed on the way.
public void addAt_<T : __BuiltinArithmeticType>(uint64_t place, T value)
{
    if (T is float) accumulate_(place, reinterpret<float>(value));
#ifdef D3D12
    else if (T is uint64_t || T is int64_t)
    {
        if (place != 0) Word<false>(place).addWithCarry(reinterpret<uint64_t>(value));
    }
#endif
    else if (place != 0) update<T, Update.Add>(place, value);
}

[ForceInline] public void storeAt_<T>(uint64_t place, T value) { POINTEE(T, place) = value; }

// Replaces a word, and returns what it held.
public W exchange_<W : __BuiltinArithmeticType>(uint64_t place, W word)
{
    return update<W, Update.Exchange>(place, word);
}

// Where a kernel's threads add to a tensor whose sums start at `slot`, or -1 if it has none.
public uint64_t placeOfSums_(uint64_t tensor, int64_t slot)
{
    return slot < 0 ? tensor : IN_GROUP + 4 * uint64_t(slot);
}

void waitForGroup()
{
#ifndef CPU
    GroupMemoryBarrierWithGroupSync();
#endif
}

public void clearSums_(int64_t count, uint thread, uint threads)
{
    for (var slot = thread; slot < count; slot += threads) setGroupSum(slot, 0);
    waitForGroup();
}

public void deliverSums_(uint64_t tensor, int64_t first, int64_t count, uint thread, uint threads)
{
    waitForGroup();
    for (var at = thread; first >= 0 && at < count; at += threads)
    {
        let sum = groupSum(uint(first) + at);
        if (sum != 0) update<float, Update.Add>(tensor + 4 * at, sum);
    }
}
