// Batcher's bitonic sort in shared memory. Between two barriers a thread holds 2^Bits items, whose
// slots differ in `Bits` neighbouring bits, and makes all comparisons along those bits.

int bitsFor(int count, int fewest)
{
    var bits = fewest;
    while (1 << bits < count) bits++;
    return bits;
}

struct Bitonic<Key : IInt, let Capacity : int, let Threads : int, let Bits : int>
{
    static const int HELD = 1 << Bits;

    // Whichever bits a thread holds, 32 neighbouring threads then meet different banks.
    static int shuffled(int slot) { return slot ^ slot >> Bits & 31; }
    static Item<Key> get(int slot) { return Shelf<Key, Capacity>.get(shuffled(slot)); }
    static void put(int slot, Item<Key> item) { Shelf<Key, Capacity>.put(shuffled(slot), item); }

    static void order(inout Item<Key> items[HELD], int first, int bit, bool falling)
    {
        let second = first | 1 << bit;
        let a = items[first];
        let b = items[second];
        let swaps = b.precedes(a) != falling;
        items[first] = { swaps ? b.key : a.key, swaps ? b.position : a.position };
        items[second] = { swaps ? a.key : b.key, swaps ? a.position : b.position };
    }

    // Number `pair` of those whose slots differ in one bit: the lower slot.
    static int lowerOf(int pair, int bit) { return pair >> bit << bit + 1 | pair & (1 << bit) - 1; }

    // Makes the first half rise and the second fall.
    static void prepare(inout Item<Key> items[HELD])
    {
        [unroll] for (int level = 1; level < Bits; level++)
            [unroll] for (int bit = Bits - 2; bit >= 0; bit--)
                [unroll] for (int pair = 0; pair < HELD / 2; pair++)
                {
                    let lower = lowerOf(pair, bit);
                    if (bit < level) order(items, lower, bit, (lower >> level & 1) != 0);
                }
    }

    static void merge(inout Item<Key> items[HELD], bool falling)
    {
        [unroll] for (int bit = Bits - 1; bit >= 0; bit--)
            [unroll] for (int pair = 0; pair < HELD / 2; pair++)
                order(items, lowerOf(pair, bit), bit, falling);
    }

    // Sorts each run of 2^runBits slots among the first `count`. It starts and ends with a barrier.
    static void sort(int count, int runBits, int thread)
    {
        GroupMemoryBarrierWithGroupSync();
        for (int level = Bits, low = 0; level <= runBits;)
        {
            for (int share = thread; share < count >> Bits; share += Threads)
            {
                let first = share >> low << low + Bits | share & (1 << low) - 1;
                Item<Key> items[HELD];
                [unroll] for (int i = 0; i < HELD; i++) items[i] = get(first ^ i << low);
                if (level == Bits) prepare(items);
                merge(items, level < runBits && (first >> level & 1) != 0);
                [unroll] for (int i = 0; i < HELD; i++) put(first ^ i << low, items[i]);
            }
            GroupMemoryBarrierWithGroupSync();
            // A level's last round may repeat some comparisons, which then change nothing.
            if (low == 0) low = ++level;
            low = integer.maximum(low - Bits, 0);
        }
    }
}

// A group sorts `Together` whole rows.
public struct Network<Key : IInt, let Threads : int, let Items : int, let Together : int>
{
    static const int BITS = Items >= 8 ? 3 : Items >= 4 ? 2 : 1;
    typealias Sorter = Bitonic<Key, Threads * Items, Threads, BITS>;

    public static void run<Rows : IRows<Key>, Ranked : IRanked<Key>>(
        Rows source, Ranked results, int group)
    {
        let thread = threadIndex();
        let runBits = bitsFor(source.length(), BITS);
        let within = (1 << runBits) - 1;
        let firstRow = group * Together;
        [unroll] for (int i = 0; i < Items; i++)
        {
            let slot = i * Threads + thread;
            let row = integer.minimum(firstRow + (slot >> runBits), source.rows() - 1);
            Sorter.put(slot, loadPadded<Key, Rows>(source, row, slot & within));
        }
        Sorter.sort(Together << runBits, runBits, thread);
        for (int slot = thread; slot < Together << runBits; slot += Threads)
        {
            let row = firstRow + (slot >> runBits);
            if (row < source.rows() && (slot & within) < results.ranks())
                results.store(row, slot & within, Sorter.get(slot));
        }
    }
}
