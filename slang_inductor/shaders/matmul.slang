// A group's tile of a matrix product. A convolution is one too, whose operands gather their windows.
module matmul;

import tiles;

// Groups that run together share a band of rows, so that both operands stay in the cache.
public int2 tileOf(uint group, uint rowTiles, uint columnTiles)
{
    const uint BAND = 8;
    let first = group / (BAND * columnTiles) * BAND;
    let within = group % (BAND * columnTiles);
    let height = min(BAND, rowTiles - first);
    return int2(first + within % height, within / height);
}

// An operand's tile has Outer rows or columns. It is Deep, 1 and not 0, if memory runs along K.
struct Side<U : IUnit, let Outer : int, let Depth : int, let Deep : int, let Threads : int>
{
    static const int LENGTH = Deep * Depth + (1 - Deep) * Outer;
    typealias Tile = Transfer<U, Outer * Depth / LENGTH, LENGTH, Threads>;
    Tile tile;

    [mutating] void fetch<A : IMatrix>(A matrix, int outer, int depth)
    {
        tile.fetch(matrix, Deep == 1 ? outer : depth, Deep == 1 ? depth : outer);
    }

    Staged<U, LENGTH, Deep == 1> stash(int at)
    {
        tile.stash(at);
        return Staged<U, LENGTH, Deep == 1>(at);
    }
}

// Down × Across teams share Rows × Columns sums, and take Depth of K in a step. A second buffer in
// shared memory saves one of a step's two barriers.
public struct Product<
    U : IUnit, let Rows : int, let Columns : int, let Depth : int, let Down : int, let Across : int,
    let Buffers : int, let LeftDeep : int, let RightDeep : int>
{
    typealias LeftSide = Side<U, Rows, Depth, LeftDeep, Down * Across * U.TEAM>;
    typealias RightSide = Side<U, Columns, Depth, RightDeep, Down * Across * U.TEAM>;

    public static void run<A : IMatrix, B : IMatrix, C : IOutput>(
        A a, B b, C output, int2 tile, int start, int stop)
    {
        let row = tile.x * Rows;
        let column = tile.y * Columns;
        let team = teamIndex<U>();
        let teamRow = team / Across * (Rows / Down);
        let teamColumn = team % Across * (Columns / Across);

        var sums = Sums<U, Rows / Down, Columns / Across>(0);
        LeftSide left;
        RightSide right;
        if (start < stop)
        {
            left.fetch(a, row, start);
            right.fetch(b, column, start);
        }
        var buffer = 0;
        for (int depth = start; depth < stop; depth += Depth)
        {
            let lefts = left.stash(buffer);
            let rights = right.stash(buffer + LeftSide.Tile.size());
            GroupMemoryBarrierWithGroupSync();
            if (depth + Depth < stop)
            {
                left.fetch(a, row, depth + Depth);
                right.fetch(b, column, depth + Depth);
            }
            sums.add(lefts.from(teamRow), rights.from(teamColumn), Count<Depth>());
            if (Buffers == 1) GroupMemoryBarrierWithGroupSync();
            else buffer = LeftSide.Tile.size() + RightSide.Tile.size() - buffer;
        }
        if (Buffers == 2) GroupMemoryBarrierWithGroupSync();
        sums.emit(output, row + teamRow, column + teamColumn);
    }
}
