implementing layers;

struct Own<P : IPlan>
{
    // What each thread has of a fragment.
    static const int SUMS = P.U.M * P.U.N / P.U.TEAM;
}

// Cuts a float32 into bfloat16 pieces of 8 bits each, from the largest down. Three hold all of it.
// An infinity goes whole into the last, which meets only the other factor's first. So it is never
// multiplied by a piece that merely happens to be zero.
float piece<P : IPlan>(float value, int which)
{
    if (P.PIECES == 1) return value;
    let mask = abs(value) < asfloat(0x7f800000) ? 0xffff0000 : 0;
    var rest = value;
    [unroll] for (int n = 0; n < P.PIECES - 1; n++)
    {
        let head = asfloat(asuint(rest) & mask);
        if (n == which) return head;
        rest -= head;
    }
    return rest;
}

// Vulkan's conversion of a matrix to bfloat16 may truncate.
float roundedPiece<P : IPlan>(float value, int which)
{
#ifndef CUDA
    if (P.E is BFloat) return BFloat.decode(BFloat.encode(value));
#endif
    return piece<P>(value, which);
}

// A quad's worth of a source's row.
Encoded loadQuad<P : IPlan, S : ISource>(S source, int row, int quad)
{
    var neighbours = Encoded();
    [unroll] for (int first = 0; first < P.U.LANES; first += S.LANES)
        source.load(row, quad * P.U.LANES + first, first, neighbours);
    return neighbours;
}

void writeQuad<P : IPlan>(int at, Encoded neighbours)
{
    if (P.PIECES > 1) return writePieces<P>(at, neighbours.decoded<P.E>());
    let words = neighbours.words;
    P.U.write(at, P.U.widen(uint4(words[0], words[1], words[2], words[3])));
}

void writePieces<P : IPlan>(int at, float values[8])
{
    [unroll] for (int n = 0; n < P.PIECES; n++)
    {
        float pieces[8];
        [unroll] for (int i = 0; i < 8; i++) pieces[i] = piece<P>(values[i], n);
        P.U.write(at + n * P.PLANE, P.U.narrow(pieces));
    }
}

// Where an element is, in an operand that starts at `at` and has lines of `length` elements.
int placeIn<P : IPlan>(int at, int length, int line, int position)
{
    return at + lineAt<P.U>(line, length / P.U.LANES) + int(uint(position) / P.U.LANES);
}

// A fragment in all of its pieces.
struct Left<P : IPlan>
{
    P.U.Left pieces[P.PIECES];

    static This load<let Deep : bool>(int at, int length)
    {
        This result;
        [unroll] for (int n = 0; n < P.PIECES; n++)
            result.pieces[n] = P.U.left<Deep>(at + n * P.PLANE, length / P.U.LANES);
        return result;
    }

    static This of(P.U.Sum sum)
    {
        This result;
        [unroll] for (int n = 0; n < P.PIECES; n++)
        {
            var own = sum;
            [unroll] for (int i = 0; i < Own<P>.SUMS; i++)
                own.set(i, roundedPiece<P>(sum.get(i), n));
            result.pieces[n] = P.U.convertRounded(own);
        }
        return result;
    }
}

struct Right<P : IPlan>
{
    P.U.Right pieces[P.PIECES];

    static This load<let Deep : bool>(int at, int length)
    {
        This result;
        [unroll] for (int n = 0; n < P.PIECES; n++)
            result.pieces[n] = P.U.right<Deep>(at + n * P.PLANE, length / P.U.LANES);
        return result;
    }
}

P.U.Sum added<P : IPlan>(P.U.Sum sum, P.U.Sum more)
{
    var result = sum;
    [unroll] for (int i = 0; i < Own<P>.SUMS; i++) result.set(i, sum.get(i) + more.get(i));
    return result;
}

// Leaves out the products of pieces that lie below the last piece's rounding. A matrix unit
// truncates as it adds, so it gets the smallest first, and never sees the running sum.
P.U.Sum multiplyAdd<P : IPlan>(Left<P> a, Right<P> b, P.U.Sum sum)
{
    if (P.PIECES == 1) return P.U.multiplyAdd(a.pieces[0], b.pieces[0], sum);
    var product = P.U.filled(0);
    [unroll] for (int rank = P.PIECES - 1; rank >= 0; rank--)
    {
        [unroll] for (int n = 0; n < P.PIECES; n++)
            if (n <= rank) product = P.U.multiplyAdd(a.pieces[n], b.pieces[rank - n], product);
    }
    return added<P>(sum, product);
}

// Adds each row's total to all of that row's sums.
P.U.Sum addRows<P : IPlan>(Left<P> a, P.U.Sum sum)
{
    let ones = P.U.right<false>(P.ONES, P.U.N / P.U.LANES);
    var total = sum;
    [unroll] for (int n = P.PIECES - 1; n >= 0; n--) total = P.U.multiplyAdd(a.pieces[n], ones, total);
    return total;
}

// Only a unit knows which sums a thread has, so they change hands in the team's scratch.
struct Spilt<P : IPlan>
{
    static const int QUADS = P.U.N / 4;
    int at;

    __init(P.U.Sum sum)
    {
        at = P.SCRATCH + teamIndex<P.U>() * lineAt<P.U>(P.U.M, QUADS);
        P.U.sync();
        P.U.store(sum, at, QUADS);
        P.U.sync();
    }

    float[8] read<let Lanes : int>(int row, uint column)
    {
        return readSums<P.U, Lanes>(at + lineAt<P.U>(row, QUADS), column);
    }
}

// Stores a fragment as an operand, at a place in lines of `length` elements.
void put<P : IPlan>(P.U.Sum sum, int at, int length)
{
    let quads = length / P.U.LANES;
    if (P.U.LANES == 4) return P.U.store(sum, at, quads);
    if (P.U.CONVERTS)
    {
        let left = Left<P>.of(sum);
        [unroll] for (int n = 0; n < P.PIECES; n++) P.U.put(left.pieces[n], at + n * P.PLANE, quads);
        return;
    }
    let spilt = Spilt<P>(sum);
    for (int n = memberIndex<P.U>(); n < P.U.M * P.U.N / 8; n += P.U.TEAM)
    {
        let row = n / (P.U.N / 8);
        let column = n % (P.U.N / 8) * 8;
        writePieces<P>(placeIn<P>(at, length, row, column), spilt.read<8>(row, column));
    }
}

// Hands a fragment to an output, which gets it at the given corner.
void emit<P : IPlan, C : IOutput>(P.U.Sum sum, C output, int row, int column)
{
    const uint ACROSS = P.U.N / C.LANES;
    let spilt = Spilt<P>(sum);
    for (uint first = 0; first < P.U.M * ACROSS; first += P.U.TEAM)
    {
        let n = first + memberIndex<P.U>();
        let down = int(n / ACROSS);
        let across = int(n % ACROSS * C.LANES);
        if (P.U.M * ACROSS % P.U.TEAM == 0 || down < P.U.M)
            output.store(row + down, column + across, spilt.read<C.LANES>(down, across));
    }
}
