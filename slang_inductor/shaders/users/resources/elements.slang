// The elements of a strided tensor. An access outside it touches nothing, and reads zero.
implementing users_resources;

#include "../pointee.slang"

#define ANY_OF(S) (T is S || T is vector<S, 2> || T is vector<S, 3> || T is vector<S, 4>)

// A tensor's elements have no padding, and a target's own types may. So they move in pieces.
#define PIECES(W) ((sizeof(T) + sizeof(W) - 1) / sizeof(W))

T loadedAs<W, T>(uint64_t place)
{
    W pieces[PIECES(W)];
    [ForceUnroll] for (int i = 0; i < PIECES(W); i++) pieces[i] = POINTEE(W, place + i * sizeof(W));
    return reinterpret<T>(pieces);
}

void storeAs<W, T>(uint64_t place, T value)
{
    let pieces = reinterpret<W[PIECES(W)]>(value);
    [ForceUnroll] for (int i = 0; i < PIECES(W); i++) POINTEE(W, place + i * sizeof(W)) = pieces[i];
}

T takenAs<W : __BuiltinArithmeticType, T>(uint64_t place)
{
    W pieces[PIECES(W)];
    [ForceUnroll] for (int i = 0; i < PIECES(W); i++)
        pieces[i] = exchange_(place + i * sizeof(W), W(0));
    return reinterpret<T>(pieces);
}

void addAs<W : __BuiltinArithmeticType, T>(uint64_t place, T value)
{
    let pieces = reinterpret<W[PIECES(W)]>(value);
    [ForceUnroll] for (int i = 0; i < PIECES(W); i++)
        addAt_(place == 0 ? 0 : place + i * sizeof(W), pieces[i]);
}

T zero<T>()
{
    uint words[PIECES(uint)] = {};
    return reinterpret<T>(words);
}

T loadedFrom<T>(uint64_t place)
{
    if (T is bool) return reinterpret<T>(POINTEE(uint8_t, place) != 0);
    if (sizeof(T) == 16) return loadedAs<uint4, T>(place);
    if (sizeof(T) == 8) return loadedAs<uint2, T>(place);
    if (sizeof(T) % 4 == 0) return loadedAs<uint, T>(place);
    if (sizeof(T) % 2 == 0) return loadedAs<uint16_t, T>(place);
    return loadedAs<uint8_t, T>(place);
}

void storeAt<T>(uint64_t place, T value)
{
    if (T is bool) POINTEE(uint8_t, place) = uint8_t(reinterpret<bool>(value));
    else if (sizeof(T) == 16) storeAs<uint4, T>(place, value);
    else if (sizeof(T) == 8) storeAs<uint2, T>(place, value);
    else if (sizeof(T) % 4 == 0) storeAs<uint, T>(place, value);
    else if (sizeof(T) % 2 == 0) storeAs<uint16_t, T>(place, value);
    else storeAs<uint8_t, T>(place, value);
}

// Any other element is made of floats: `functions/resources.py` sees to that.
void addTo<T>(uint64_t place, T value)
{
    if (ANY_OF(half)) addAs<half, T>(place, value);
    else if (ANY_OF(double)) addAs<double, T>(place, value);
    else if (ANY_OF(int) || ANY_OF(uint)) addAs<uint, T>(place, value);
    else if (ANY_OF(int64_t) || ANY_OF(uint64_t)) addAs<uint64_t, T>(place, value);
    else addAs<float, T>(place, value);
}

// `functions/views.py` makes room for at least this much.
static const int SPARE_BYTES = 256;

public struct Elements_<T, let D : int>
{
    uint64_t address;
    uint64_t spare;
    uint sizes[D];
    uint strides[D];  // In bytes.
    uint number;
    bool writable;

    public __init(View_ view)
    {
        address = view.address;
        spare = view.spare;
        number = view.number;
        writable = view.writable;
        [ForceUnroll] for (int i = 0; i < D; i++)
        {
            sizes[i] = view.size(i);
            strides[i] = view.stride(i);
        }
        settle();
    }

    // `read` needs an address that it may load from, even where there is no element.
    [mutating] void settle()
    {
#ifndef ANALYSIS
        [ForceUnroll] for (int i = 0; i < D; i++)
        {
            if (sizes[i] != 0) continue;
            address = spare;
            strides = {};
        }
#endif
    }

    // The same memory with elements of another type, and no dimensions yet.
    Elements_<U, N> bare<U, let N : int>()
    {
        var other = Elements_<U, N>(absentView_(spare));
        other.address = address;
        other.number = number;
        other.writable = writable;
        return other;
    }

    Elements_<U, D> cast<U>()
    {
        var other = bare<U, D>();
        other.sizes = sizes;
        other.strides = strides;
        return other;
    }

    // The same memory as one row, of elements that have `size` bytes.
    Elements_<U, 1> row<U>(uint size)
    {
        var row = bare<U, 1>();
        row.strides[0] = size;
        // Its rows may lie apart, and then what is between them is not the tensor's.
        var bytes = uint64_t(T is bool ? 1 : sizeof(T));
        var isDense = true;
        [ForceUnroll] for (int i = D - 1; i >= 0; i--)
        {
            isDense = isDense && (sizes[i] == 1 || strides[i] == bytes);
            bytes *= sizes[i];
        }
        row.sizes[0] = isDense ? uint(bytes / size) : 0;
        row.settle();
        return row;
    }

    // The address of an element, or 0 where there is none.
    [__NoSideEffect] uint64_t place(int index[D], bool writes)
    {
        var place = address;
        var inside = writable || !writes;
        [ForceUnroll] for (int i = 0; i < D; i++)
        {
            inside = and(inside, uint(index[i]) < sizes[i]);
            place += uint64_t(uint(index[i])) * strides[i];
        }
        report(inside);
#ifdef ANALYSIS
        return place;
#else
        return inside ? place : 0;
#endif
    }

    void report(bool inside)
    {
#ifndef ANALYSIS
        if (REPORTS_FAULTS_ && !inside && number != 0) POINTEE(uint, spare) = number;
#endif
    }

    [__NoSideEffect] T read(int index[D])
    {
        if (sizeof(T) > SPARE_BYTES && place(index, false) == 0) return zero<T>();
        // With no branch, and a term for each axis that neighbouring loads share. A network unrolls
        // thousands of these.
        var safe = address;
        var inside = true;
        [ForceUnroll] for (int i = 0; i < D; i++)
        {
            let fits = uint(index[i]) < sizes[i];
            inside = and(inside, fits);
            safe += uint64_t(select(fits, uint(index[i]), 0u)) * strides[i];
        }
        report(inside);
        let value = loadedFrom<T>(safe);
        return inside ? value : zero<T>();
    }

    void write(int index[D], T value)
    {
        let at = place(index, true);
        if (at != 0) storeAt(at, value);
    }

    void add(int index[D], T value) { addTo(place(index, true), value); }

    // Reads an element, and leaves zero. Of the threads that take one, a single one gets it.
    T take(int index[D])
    {
        let at = place(index, true);
        if (at == 0) return zero<T>();
        if (sizeof(T) % 4 == 0) return takenAs<uint, T>(at);
        return takenAs<uint16_t, T>(at);
    }
}

// Elements whose loads and stores have derivatives. `slopes` holds tangents or gradients.
public struct DiffElements_<T : IDifferentiable, let D : int>
{
    Elements_<T, D> values;
    Elements_<T.Differential, D> slopes;

    public __init(Elements_<T, D> values, Elements_<T.Differential, D> slopes)
    {
        this.values = values;
        this.slopes = slopes;
    }

    [ForwardDerivative(readForward)] [BackwardDerivative(readBackward)] [NoDiffThis]
    T read(int index[D]) { return values.read(index); }
    // For elements that stay as they are. A derivative loads them again, and need not keep them.
    [ForwardDerivative(readForward)] [BackwardDerivative(readBackward)] [NoDiffThis]
    [__NoSideEffect] [PreferRecompute] T readFixed(int index[D]) { return values.read(index); }
    [ForwardDerivative(readForward)] [BackwardDerivative(readOnceBackward)] [NoDiffThis]
    T readOnce(int index[D]) { return values.read(index); }

    DifferentialPair<T> readForward(int index[D])
    {
        return diffPair(values.read(index), slopes.read(index));
    }

    void readBackward(int index[D], T.Differential gradient) { slopes.add(index, gradient); }
    void readOnceBackward(int index[D], T.Differential gradient) { slopes.write(index, gradient); }

    [ForwardDerivative(writeForward)] [BackwardDerivative(writeBackward)] [NoDiffThis]
    void write(int index[D], T value) { values.write(index, value); }

    void writeForward(int index[D], DifferentialPair<T> value)
    {
        values.write(index, value.p);
        slopes.write(index, value.d);
    }

    // What the element held before has no part in the result, so its gradient becomes zero.
    void writeBackward(int index[D], inout DifferentialPair<T> value)
    {
        value = diffPair(value.p, slopes.take(index));
    }
}

[__readNone] int[D] inOrder<I : __BuiltinIntegerType, let D : int>(I index[D])
{
    int plain[D];
    [ForceUnroll] for (int i = 0; i < D; i++) plain[i] = index[i].toInt();
    return plain;
}

// A vector's x is the last dimension, as in an image.
[__readNone] int[D] reversed<I : __BuiltinIntegerType, let D : int>(vector<I, D> index)
{
    int plain[D];
    [ForceUnroll] for (int i = 0; i < D; i++) plain[i] = index[D - 1 - i].toInt();
    return plain;
}

[__readNone] int[D] counted<let D : int, let N : int>(int index[N])
{
    static_assert(N == D, "A tensor takes one index for each of its dimensions.");
    int plain[D];
    [ForceUnroll] for (int i = 0; i < D; i++) plain[i] = index[i];
    return plain;
}
