// Threads of a group working together: reductions and scans through shuffles and shared memory.
//
// Every thread of the group must make each call. SUBGROUP_SIZE is the device's, or 1.
module group;

#ifdef D3D12
import bound;
#endif

public interface IMergeable
{
    // Associative. `this` covers the earlier elements.
    This merge(This later);
    // The state that another thread of this subgroup holds: `shuffle` of each field.
    This of(int thread);
}

static const int SUBGROUP = SUBGROUP_SIZE;

uint shuffleWord(uint word, int lane)
{
    __target_switch
    {
    case cuda: __intrinsic_asm "__shfl_sync(0xffffffff, $0, $1)";
    case cpp: return word;
    default: return SUBGROUP > 1 ? WaveShuffle(word, lane) : word;
    }
}

// For numbers of 4 or 8 bytes. A whole struct may hold padding, which Slang cannot cast.
public T shuffle<T>(T number, int thread)
{
    var words = bit_cast<uint[sizeof(T) / 4]>(number);
    [unroll] for (int i = 0; i < sizeof(T) / 4; i++)
        words[i] = shuffleWord(words[i], thread & SUBGROUP - 1);
    return bit_cast<T>(words);
}

#ifndef CPU
// WaveActiveSum and its kin vote and branch on CUDA, and know only a few operators.
S butterfly<S : IMergeable, let Stride : int, let Count : int>(S state, int thread)
{
    [unroll] for (int distance = Stride; distance < Stride * Count; distance *= 2)
        state = state.merge(state.of(thread ^ distance));
    return state;
}

struct Shared<S, let N : int>
{
#ifdef D3D12
    static const SharedWords<This, S, N> slots = SharedWords<This, S, N>();
#else
    static groupshared S slots[N];
#endif
}

struct Several<S : IMergeable, let N : int> : IMergeable
{
    S states[N];

    This merge(This later)
    {
        This merged;
        [unroll] for (int i = 0; i < N; i++) merged.states[i] = states[i].merge(later.states[i]);
        return merged;
    }

    This of(int thread)
    {
        This theirs;
        [unroll] for (int i = 0; i < N; i++) theirs.states[i] = states[i].of(thread);
        return theirs;
    }
}

S reduceOne<S : IMergeable, let Threads : int, let Stride : int, let Count : int>(
    S state, int thread)
{
    // A team of `Count` threads has NEAR of them in each of FAR subgroups.
    static const int ROOM = Stride < SUBGROUP ? SUBGROUP / Stride : 1;
    static const int NEAR = Count < ROOM ? Count : ROOM;
    static const int FAR = Count / NEAR;
    state = butterfly<S, Stride, NEAR>(state, thread);
    if (FAR == 1) return state;

    typealias Partials = Shared<S, Threads / NEAR>;
    let member = uint(thread) / Stride % Count;
    let first = uint(thread) / (Stride * Count) * (Stride * FAR) + uint(thread) % Stride;
    GroupMemoryBarrierWithGroupSync();  // An earlier call may still be reading.
    if (member % NEAR == 0) Partials.slots[first + member / NEAR * Stride] = state;
    GroupMemoryBarrierWithGroupSync();

    static const int READERS = (FAR & -FAR) < NEAR ? FAR & -FAR : NEAR;
    state = Partials.slots[first + member % READERS * Stride];
    for (int i = READERS; i < FAR; i += READERS)
        state = state.merge(Partials.slots[first + (i + member % READERS) * Stride]);
    return butterfly<S, Stride, READERS>(state, thread);
}

// Merges each of N states over `Count` threads that lie `Stride` apart, and gives each thread the
// results. Both are powers of two or whole subgroups, and `merge` must commute. `AtOnce` states
// share their barriers.
public void reduceAcross<
    S : IMergeable, let N : int, let AtOnce : int, let Threads : int, let Stride : int,
    let Count : int>(
    inout S states[N], int thread)
{
    [unroll] for (int first = 0; first < N; first += AtOnce)
    {
        Several<S, AtOnce> several;
        [unroll] for (int i = 0; i < AtOnce; i++) several.states[i] = states[first + i];
        several = reduceOne<Several<S, AtOnce>, Threads, Stride, Count>(several, thread);
        [unroll] for (int i = 0; i < AtOnce; i++) states[first + i] = several.states[i];
    }
}

#ifdef CUDA
void clusterBarrier(bool publishes) { __intrinsic_asm "cluster_barrier($0)"; }
void send<S>(__ref S place, S state, int group) { __intrinsic_asm "(*in_group($0, $2) = $1)"; }

// Merges N states that are the same throughout each of a cluster's groups. This one is `rank`.
public void reduceAcrossCluster<S : IMergeable, let N : int, let Groups : int>(
    inout S states[N], int thread, int rank)
{
    typealias Inbox = Shared<Several<Several<S, N>, 1>, Groups>;
    clusterBarrier(false);  // The others have started, and have read what an earlier call sent.
    if (thread < Groups) send(Inbox.slots[rank].states[0].states, states, thread);
    clusterBarrier(true);
    var all = Inbox.slots[0];
    [unroll] for (int i = 1; i < Groups; i++) all = all.merge(Inbox.slots[i]);
    states = all.states[0].states;
}
#endif

// A tile has N * X rows of R items. A thread gives item thread % R of the rows that lie X apart
// from thread / R, and gets item thread / X of N neighbouring rows.
public void turnAcross<T, let N : int, let X : int, let R : int>(inout T items[N], int thread)
{
    typealias Tile = Shared<T, N * X * R>;
    GroupMemoryBarrierWithGroupSync();  // An earlier call may still be reading.
    [unroll] for (int i = 0; i < N; i++)
    {
        // Rows are rotated, so that the threads that read together meet different banks.
        let row = uint(i * X) + uint(thread) / R;
        Tile.slots[row * R + (uint(thread) + row / N) % R] = items[i];
    }
    GroupMemoryBarrierWithGroupSync();
    let x = uint(thread) % X;
    [unroll] for (int i = 0; i < N; i++)
        items[i] = Tile.slots[(x * N + i) * R + (uint(thread) / X + x) % R];
}

// Gives every thread the state of the first.
public S broadcastAcross<S>(S state, int thread)
{
    typealias Slot = Shared<S[1], 1>;
    GroupMemoryBarrierWithGroupSync();
#ifdef D3D12
    if (thread == 0) Slot.slots[0] = { state };
#else
    if (thread == 0) Slot.slots[0][0] = state;
#endif
    GroupMemoryBarrierWithGroupSync();
    return Slot.slots[0][0];
}

// Scans the items of `Count` neighbouring threads in place. `carry` covers everything before
// them, unless `isFirst`; afterwards it covers them too. No identity is needed.
public void scanAcross<S : IMergeable, let Threads : int, let Count : int, let N : int>(
    inout S items[N], inout S carry, bool isFirst, int thread)
{
    static const int NEAR = Count < SUBGROUP ? Count : SUBGROUP;
    static const int FAR = Count / NEAR;
    let lane = thread & NEAR - 1;
    [unroll] for (int i = 1; i < N; i++) items[i] = items[i - 1].merge(items[i]);
    var running = items[N - 1];
    [unroll] for (int distance = 1; distance < NEAR; distance *= 2)
    {
        let earlier = running.of(thread - distance);
        if (lane >= distance) running = earlier.merge(running);
    }
    let neighbour = running.of(thread - 1);

    var before = carry;
    var hasBefore = !isFirst;
    if (FAR == 1)
    {
        let total = running.of(thread | NEAR - 1);
        carry = isFirst ? total : carry.merge(total);
    }
    else
    {
        typealias Totals = Shared<S, Threads / NEAR>;
        let own = int(uint(thread) / NEAR);
        GroupMemoryBarrierWithGroupSync();
        if (lane == NEAR - 1) Totals.slots[own] = running;
        GroupMemoryBarrierWithGroupSync();
        for (int i = 0; i < FAR; i++)
        {
            if (i == (own & FAR - 1)) before = carry;
            let total = Totals.slots[(own & ~(FAR - 1)) + i];
            carry = isFirst && i == 0 ? total : carry.merge(total);
        }
        hasBefore = hasBefore || (own & FAR - 1) > 0;
    }
    if (lane > 0) before = hasBefore ? before.merge(neighbour) : neighbour;
    if (hasBefore || lane > 0)
        [unroll] for (int i = 0; i < N; i++) items[i] = before.merge(items[i]);
}
#endif
