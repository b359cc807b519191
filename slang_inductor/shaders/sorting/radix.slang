// One pass of a radix sort: a stable sort by the keys' lowest 8 bits. One dispatch counts the
// digits of each tile of a row, and another moves the tile's items to their ranks.
//
// A group has only one tile, so that neighbouring tiles are stored at about the same time. Their
// short runs then meet in the cache, and do not reach memory as parts of a line.

static const int DIGIT_BITS = 8;
static const int DIGITS = 1 << DIGIT_BITS;
static const int SUBGROUP = SUBGROUP_SIZE;

public interface ICountsOut { void store(int row, int tile, int digit, uint count); }
public interface ICountsIn { uint load(int row, int tile, int digit); }

int digitOf<Key : IInt>(Key key) { return (key & Key(DIGITS - 1)).toInt(); }

uint countOnes(uint word)
{
    __target_switch
    {
    case cuda: __intrinsic_asm "__popc($0)";
    default: return countbits(word);
    }
}

int highestOne(uint word)
{
    __target_switch
    {
    case cuda: __intrinsic_asm "(31 - __clz($0))";
    default: return int(firstbithigh(word));
    }
}

// Of 32 of the subgroup's lanes, those that agree with this one on a bit.
uint agreeing(uint digit, uint bit, int word)
{
    __target_switch
    {
    case cuda: __intrinsic_asm "agreeing_lanes($0, $1)";
    default:
        let isSet = (digit & bit) != 0;
        return SUBGROUP > 1 ? WaveActiveBallot(isSet)[word] ^ (isSet ? 0 : ~0u) : 1;
    }
}

// The lanes of a subgroup that have this one's digit.
struct Peers
{
    uint count;
    uint earlier;
    int last;

    __init(int digit, int lane)
    {
        count = 0;
        earlier = 0;
        last = 0;
        let below = (1u << (lane & 31)) - 1;
        [unroll] for (int word = 0; word * 32 < SUBGROUP; word++)
        {
            var alike = SUBGROUP < 32 ? (1u << SUBGROUP % 32) - 1 : ~0u;
            [unroll] for (int bit = 0; bit < DIGIT_BITS; bit++)
                alike &= agreeing(uint(digit), 1u << bit, word);
            let own = SUBGROUP > 32 ? lane / 32 : 0;
            count += countOnes(alike);
            earlier += countOnes(word < own ? alike : word > own ? 0 : alike & below);
            if (SUBGROUP <= 32 || alike != 0) last = word * 32 + highestOne(alike);
        }
    }
}

struct Count : IMergeable
{
    uint number;
    This merge(This later) { return { number + later.number }; }
    This of(int thread) { return { shuffle(number, thread) }; }
}

struct Tallies<let N : int>
{
    static groupshared uint slots[N];
}

// For each digit, how far its items move from their slots in the tile.
static groupshared uint moves[DIGITS];

// With `Scanned`, each count that is loaded includes those of the row's earlier tiles.
public struct Radix<Key : IInt, let Threads : int, let Items : int, let Scanned : bool>
{
    static const int TILE = Threads * Items;
    static const int SUBGROUPS = Threads / SUBGROUP;
    // Each thread looks after so many neighbouring digits.
    static const int OWN = DIGITS / Threads;
    static const int TILES_AT_ONCE = OWN == 1 ? 32 : 1;
    typealias Tile = Shelf<Key, TILE>;
    typealias Places = Tallies<SUBGROUPS * DIGITS>;

    // Padding counts too. It is last of all, so it changes no rank.
    public static void count<Rows : IRows<Key>, Counts : ICountsOut>(
        Rows source, Counts counts, int row, int tile)
    {
        typealias Seen = Tallies<DIGITS>;
        let thread = threadIndex();
        let first = tile * TILE + thread;
        let items = loadSpaced<Key, Rows, Items, Threads>(source, row, first, (tile + 1) * TILE);
        [unroll] for (int i = 0; i < OWN; i++) Seen.slots[i * Threads + thread] = 0;
        GroupMemoryBarrierWithGroupSync();
        [unroll] for (int i = 0; i < Items; i++)
            InterlockedAdd(Seen.slots[digitOf(items[i].key)], 1u);
        GroupMemoryBarrierWithGroupSync();
        [unroll] for (int i = 0; i < OWN; i++)
            counts.store(row, tile, i * Threads + thread, Seen.slots[i * Threads + thread]);
    }

    // For each of the thread's digits, the sum over all lower ones.
    static uint[OWN] sumsBefore(uint counts[OWN], int thread)
    {
        Count sums[OWN];
        Count total = { 0 };
        [unroll] for (int i = 0; i < OWN; i++) sums[i].number = counts[i];
        scanAcross<Count, Threads, Threads, OWN>(sums, total, true, thread);
        uint before[OWN];
        [unroll] for (int i = 0; i < OWN; i++) before[i] = sums[i].number - counts[i];
        return before;
    }

    // For each of the thread's digits, the rank of the tile's first item with it.
    static uint[OWN] firstRanks<Counts : ICountsIn>(
        Counts counts, int row, int tile, int tiles, int thread)
    {
        uint all[OWN];
        uint earlier[OWN];
        [unroll] for (int i = 0; i < OWN; i++)
        {
            let digit = thread * OWN + i;
            all[i] = Scanned ? counts.load(row, tiles - 1, digit) : 0;
            earlier[i] = Scanned && tile > 0 ? counts.load(row, tile - 1, digit) : 0;
        }
        for (int first = 0; first < tiles && !Scanned; first += TILES_AT_ONCE)
            [unroll] for (int step = 0; step < TILES_AT_ONCE; step++)
                [unroll] for (int i = 0; i < OWN; i++)
                {
                    let other = first + step;
                    let count = other < tiles ? counts.load(row, other, thread * OWN + i) : 0;
                    all[i] += count;
                    earlier[i] += other < tile ? count : 0;
                }
        var ranks = sumsBefore(all, thread);
        [unroll] for (int i = 0; i < OWN; i++) ranks[i] += earlier[i];
        return ranks;
    }

    // Puts the items on the shelf in the order of their digits, and sets `moves`. Padding has the
    // highest digit, and so stays last.
    static void sortTile(Item<Key> items[Items], uint firsts[OWN], int thread)
    {
        let lane = thread & SUBGROUP - 1;
        let table = int(uint(thread) / SUBGROUP) * DIGITS;
        for (int i = 0; i < SUBGROUPS * OWN; i++) Places.slots[i * Threads + thread] = 0;
        GroupMemoryBarrierWithGroupSync();

        // Among the subgroup's items with the same digit.
        uint ranks[Items];
        [unroll] for (int i = 0; i < Items; i++)
        {
            let digit = digitOf(items[i].key);
            let peers = Peers(digit, lane);
            var seen = 0u;
            if (lane == peers.last) InterlockedAdd(Places.slots[table + digit], peers.count, seen);
            ranks[i] = shuffle(seen, peers.last) + peers.earlier;
        }
        GroupMemoryBarrierWithGroupSync();

        uint totals[OWN];
        [unroll] for (int i = 0; i < OWN; i++)
        {
            totals[i] = 0;
            for (int other = 0; other < SUBGROUPS; other++)
                totals[i] += Places.slots[other * DIGITS + thread * OWN + i];
        }
        let starts = sumsBefore(totals, thread);
        [unroll] for (int i = 0; i < OWN; i++)
        {
            let digit = thread * OWN + i;
            moves[digit] = firsts[i] - starts[i];
            var slot = starts[i];
            for (int other = 0; other < SUBGROUPS; other++)
            {
                let count = Places.slots[other * DIGITS + digit];
                Places.slots[other * DIGITS + digit] = slot;
                slot += count;
            }
        }
        GroupMemoryBarrierWithGroupSync();
        [unroll] for (int i = 0; i < Items; i++)
            Tile.put(int(Places.slots[table + digitOf(items[i].key)] + ranks[i]), items[i]);
        GroupMemoryBarrierWithGroupSync();
    }

    // The tile is sorted in shared memory first, so that neighbouring threads store side by side.
    public static void move<Rows : IRows<Key>, Counts : ICountsIn, Ranked : IRanked<Key>>(
        Rows source, Counts counts, Ranked results, int row, int tile)
    {
        let thread = threadIndex();
        // A subgroup has a run of the tile, and each of its steps takes the next few items.
        let lane = thread & SUBGROUP - 1;
        let first = tile * TILE + (thread - lane) * Items + lane;
        let items = loadSpaced<Key, Rows, Items, SUBGROUP>(source, row, first, (tile + 1) * TILE);
        let tiles = (source.length() - 1) / TILE + 1;
        sortTile(items, firstRanks(counts, row, tile, tiles, thread), thread);
        [unroll] for (int i = 0; i < Items; i++)
        {
            let slot = i * Threads + thread;
            let item = Tile.get(slot);
            let rank = int(moves[digitOf(item.key)] + uint(slot));
            if (rank < results.ranks()) results.store(row, rank, item);  // Padding's is too high.
        }
    }
}
