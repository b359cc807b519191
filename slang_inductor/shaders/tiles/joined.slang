implementing tiles;

// An operand as joined teams read it: blocks of eight lines, each cut into panels of up to eight
// quads. In a panel each line has its quads in another order, to spread them over the banks.
struct Panels<let Quads : int>
{
    static const int WIDTH = 2 << int(Quads % 4 == 0) + int(Quads % 8 == 0);

    // Every operand starts at a multiple of 64 quads, as the order depends on the address.
    static int size(int lines) { return (lines * Quads + 63) / 64 * 64; }

    static int place(uint line, uint quad)
    {
        let shuffled = quad % WIDTH ^ line % 8 * WIDTH / 8;
        return int(line / 8 * 8 * Quads + quad / WIDTH * 8 * WIDTH + line % 8 * WIDTH + shuffled);
    }

    // PTX's matrix descriptor, from a line that starts a block.
    static uint64_t describe(int at, int line, int quad)
    {
        let start = tileAddress() / 16 + uint(at + place(line, quad));
        let order = WIDTH == 8 ? 1u : WIDTH == 4 ? 2u : 3u;
        return uint64_t(order << 30 | 8 * Quads) << 32 | start + (8 * WIDTH << 16);
    }
}

uint tileAddress() { __intrinsic_asm "uint(__cvta_generic_to_shared(tile_memory))"; }

void beginJoined<S>(inout S sums) { __intrinsic_asm "warpgroup_begin($0)"; }
void beginJoined<S, L>(inout S sums, inout L lefts) { __intrinsic_asm "warpgroup_begin($0, $1)"; }
void endJoined() { __intrinsic_asm "warpgroup_end()"; }
void awaitJoined<S>(inout S sums, bool butLast) { __intrinsic_asm "warpgroup_await($0, $1)"; }
void publishToJoined() { __intrinsic_asm "warpgroup_publish()"; }

void multiplyJoined<S, L>(bool isBFloat, inout S sums, L left, uint64_t right, int stride)
{
    __intrinsic_asm "warpgroup_multiply($0, $1, $2, $3, $4)";
}

// The first of the teams that multiply with this one. The shuffle shows the compiler that a whole
// warp agrees on it.
public int leadingTeam<U : IUnit>()
{
    if (U.JOINED == 1) return teamIndex<U>();
    return ofFirstLane(teamIndex<U>() / U.JOINED * U.JOINED);
}

int ofFirstLane(int value) { __intrinsic_asm "__shfl_sync(0xffffffff, $0, 0)"; }
