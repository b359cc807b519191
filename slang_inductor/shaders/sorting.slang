// Stable sorts of rows of unsigned keys. Lowering turns every dtype, and a falling order, into such
// keys. No group waits for another, and every thread of a group must make each call.
//
// | Method  | For                   | Does                                                       |
// |---------|-----------------------|------------------------------------------------------------|
// | Network | Rows that fit a group | A bitonic sort in shared memory                            |
// | Select  | A few of a long row   | Keeps the first few of each tile, until one tile is left   |
// | Radix   | Any others            | Counts a digit in each tile, and moves the items by it     |
module sorting;

#ifdef D3D12
import bound;
#endif

import group;
import integer;
import launch;

// Positions differ, so the order of items is total, and any way to sort them is stable.
public struct Item<Key : IInt>
{
    public Key key;
    public uint position;

    // It follows every real item.
    internal static This padding() { return { ~Key(0), ~0u }; }

    internal bool precedes(This other)
    {
        if (sizeof(Key) == 8) return key == other.key ? position < other.position : key < other.key;
        return (key.toUInt64() << 32 | position) < (other.key.toUInt64() << 32 | other.position);
    }
}

public interface IRows<Key : IInt>
{
    int rows();
    int length();
    Item<Key> load(int row, int position);
}

public interface IRanked<Key : IInt>
{
    // How many of each row are wanted.
    int ranks();
    void store(int row, int rank, Item<Key> item);
}

// It does not branch, so that all of a thread's loads are in flight together.
Item<Key> loadPadded<Key : IInt, Rows : IRows<Key>>(Rows source, int row, int position)
{
    let item = source.load(row, integer.minimum(position, source.length() - 1));
    let padding = Item<Key>.padding();
    let inside = position < source.length();
    return { inside ? item.key : padding.key, inside ? item.position : padding.position };
}

// A thread's items of a tile that ends before `stop`. All but a row's last need no padding.
Item<Key>[Items] loadSpaced<Key : IInt, Rows : IRows<Key>, let Items : int, let Stride : int>(
    Rows source, int row, int first, int stop)
{
    Item<Key> items[Items];
    if (stop <= source.length())
        [unroll] for (int i = 0; i < Items; i++) items[i] = source.load(row, first + i * Stride);
    else
        [unroll] for (int i = 0; i < Items; i++)
            items[i] = loadPadded<Key, Rows>(source, row, first + i * Stride);
    return items;
}

// Items in shared memory.
struct Shelf<Key : IInt, let Capacity : int>
{
#ifdef D3D12
    typealias Keys = SharedWords<This, Key, Capacity>;
    static const Keys keys = Keys();
#else
    static groupshared Key keys[Capacity];
#endif
    static groupshared uint positions[Capacity];

    static Item<Key> get(int slot) { return { keys[slot], positions[slot] }; }

    static void put(int slot, Item<Key> item)
    {
        keys[slot] = item.key;
        positions[slot] = item.position;
    }
}

#include "sorting/network.slang"
#include "sorting/select.slang"
#include "sorting/radix.slang"
