// A group finds the first `Kept` items of its tile of a row, in order, without sorting the tile.
//
// It sorts only each thread's best item. Number `Kept` of those bounds the answer, and few others
// come before it: at most all items of `Kept` threads, for which `Capacity` has room.

static groupshared uint candidates;

public struct Select<
    Key : IInt, let Threads : int, let Items : int, let Kept : int, let Capacity : int>
{
    static const int BITS = 2;
    static const int TILE = Threads * Items;
    typealias Sorter = Bitonic<Key, Capacity, Threads, BITS>;

    public static void run<Rows : IRows<Key>, Ranked : IRanked<Key>>(
        Rows source, Ranked results, int row, int tile)
    {
        let thread = threadIndex();
        let padding = Item<Key>.padding();
        let first = tile * TILE + thread;
        let items = loadSpaced<Key, Rows, Items, Threads>(source, row, first, (tile + 1) * TILE);
        var best = items[0];
        [unroll] for (int i = 1; i < Items; i++)
            if (items[i].precedes(best)) best = items[i];

        Sorter.put(thread, best);
        if (thread == 0) candidates = 0;
        Sorter.sort(Threads, bitsFor(Threads, BITS), thread);
        let bound = Sorter.get(Kept - 1);
        GroupMemoryBarrierWithGroupSync();

        var own = 0u;
        [unroll] for (int i = 0; i < Items; i++) own += uint(items[i].precedes(bound));
        if (own != 0)
        {
            // The bound itself takes slot 0. It may be padding, which no padding precedes.
            uint slot;
            InterlockedAdd(candidates, own, slot);
            [unroll] for (int i = 0; i < Items; i++)
                if (items[i].precedes(bound)) Sorter.put(int(++slot), items[i]);
        }
        if (thread == 0) Sorter.put(0, bound);
        GroupMemoryBarrierWithGroupSync();

        let count = int(candidates) + 1;
        let runBits = bitsFor(integer.maximum(count, Kept), BITS);
        for (int slot = count + thread; slot < 1 << runBits; slot += Threads)
            Sorter.put(slot, padding);
        Sorter.sort(1 << runBits, runBits, thread);
        if (thread < Kept && tile * Kept + thread < results.ranks())
            results.store(row, tile * Kept + thread, Sorter.get(thread));
    }
}
