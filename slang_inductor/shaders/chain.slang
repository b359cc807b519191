// A scan over many groups in one pass: decoupled look-back (Merrill and Garland, 2016).
//
// Each group posts its own total at once, and later that of everything up to it. A post is one
// link for each word of the state, with the kind of post above the word, so no fence is needed.
// The links start as zeros, and the device must let a group wait for those before it.
module chain;

import elements;
import group;
import storage;

static const uint OWN = 1;
static const uint COMPLETE = 2;

struct Post<S : IMergeable> : IMergeable
{
    S state;
    uint kind;

    This merge(This later)
    {
        if (later.kind == COMPLETE) return later;
        return { state.merge(later.state), kind };
    }

    This of(int thread) { return { state.of(thread), shuffle(kind, thread) }; }

    void send(Output<UInt64> links, int64_t slot)
    {
        let words = bit_cast<uint[sizeof(S) / 4]>(state);
        [unroll] for (int i = 0; i < sizeof(S) / 4; i++)
            links.storeCoherent(slot * (sizeof(S) / 4) + i, uint64_t(kind) << 32 | words[i]);
    }

    // The kind is zero unless all words are of one post.
    static This peek(Output<UInt64> links, int64_t slot)
    {
        uint words[sizeof(S) / 4];
        var kind = OWN | COMPLETE;
        [unroll] for (int i = 0; i < sizeof(S) / 4; i++)
        {
            let link = links.loadCoherent(slot * (sizeof(S) / 4) + i);
            words[i] = uint(link);
            kind &= uint(link >> 32);
        }
        return { bit_cast<S>(words), kind };
    }
}

// Returns the total of the row's earlier iterations, which means nothing for the first. The row's slots
// start at `first`. Every thread of the group must call it, with the same `total`.
public S lookBack<S : IMergeable>(
    Output<UInt64> links, int64_t first, int64_t iteration, S total, int thread)
{
    Post<S> own = { total, iteration == 0 ? COMPLETE : OWN };
    if (thread == 0) own.send(links, first + iteration);
    if (iteration == 0) return total;

    Post<S> before = { total, 0 };
    if (thread < SUBGROUP_SIZE)
    {
        for (var end = iteration; before.kind != COMPLETE;)
        {
            let at = end - SUBGROUP_SIZE + thread;
            var post = Post<S>.peek(links, first + (at < 0 ? 0 : at));
            var missing = uint(post.kind == 0);
            [unroll] for (int distance = 1; distance < SUBGROUP_SIZE; distance *= 2)
            {
                missing |= shuffle(missing, thread ^ distance);
                let other = post.of(thread ^ distance);
                post = (thread & distance) == 0 ? post.merge(other) : other.merge(post);
            }
            if (missing != 0) continue;
            before = end == iteration ? post : post.merge(before);
            end -= SUBGROUP_SIZE;
        }
        if (thread == 0) before.merge(own).send(links, first + iteration);
    }
    return broadcastAcross(before.state, thread);
}
