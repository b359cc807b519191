// The states of reductions. `add` takes an element, and `merge` another state.
module reductions;

import group;
import integer;
import math;

public interface INumber
{
    static This zero();
    static This one();
    static This lowest();
    static This highest();
    This plus(This other);
    This times(This other);
    This larger(This other);
    This smaller(This other);
    // Whether it comes first in the order of argmax, or of argmin. NaN leads both.
    bool outranks(This other, bool descending);
}

public interface IReal : INumber
{
    This exponential();
    This over(This count);
    This timesPlus(This factor, This term);
}

#define INTEGER(T, LOWEST, HIGHEST) \
    public extension T : INumber \
    { \
        public static T zero() { return 0; } \
        public static T one() { return 1; } \
        public static T lowest() { return LOWEST; } \
        public static T highest() { return HIGHEST; } \
        public T plus(T other) { return integer.add(this, other); } \
        public T times(T other) { return integer.mul(this, other); } \
        public T larger(T other) { return integer.maximum(this, other); } \
        public T smaller(T other) { return integer.minimum(this, other); } \
        public bool outranks(T other, bool descending) \
        { \
            return descending ? this > other : this < other; \
        } \
    }

#define REAL(T, FUNCTIONS) \
    public extension T : IReal \
    { \
        public static T zero() { return 0; } \
        public static T one() { return 1; } \
        public static T lowest() { return -highest(); } \
        public static T highest() { return T(asfloat(0x7f800000)); } \
        public T plus(T other) { return this + other; } \
        public T times(T other) { return this * other; } \
        public T larger(T other) { return math.maximum(this, other); } \
        public T smaller(T other) { return math.minimum(this, other); } \
        public bool outranks(T other, bool descending) \
        { \
            return !(descending ? this <= other : this >= other) & other == other; \
        } \
        public T exponential() { return FUNCTIONS.exp(this); } \
        public T over(T count) { return FUNCTIONS.divide(this, count); } \
        public T timesPlus(T factor, T term) { return math.fma(this, factor, term); } \
    }

INTEGER(int, -0x7fffffff - 1, 0x7fffffff)
INTEGER(uint, 0, ~0u)
INTEGER(int64_t, -0x7fffffffffffffffll - 1, 0x7fffffffffffffffll)
INTEGER(uint64_t, 0, ~0ull)
// Only corrections are divided here, and only terms of at most 1 raised, so quick ones serve.
REAL(float, quick)
REAL(double, math)

#define SIMPLE(Name, Constraint, IDENTITY, MERGED) \
    public struct Name<T : Constraint> : IMergeable \
    { \
        public T value; \
        public static This empty() { return { IDENTITY }; } \
        public This of(int thread) { return { shuffle(value, thread) }; } \
        public This merge(This later) { return { MERGED }; } \
        [mutating] public void add(T element) { this = merge({ element }); } \
    }

SIMPLE(Sum, INumber, T.zero(), value.plus(later.value))
SIMPLE(Product, INumber, T.one(), value.times(later.value))
SIMPLE(Maximum, INumber, T.lowest(), value.larger(later.value))
SIMPLE(Minimum, INumber, T.highest(), value.smaller(later.value))
SIMPLE(Parity, __BuiltinIntegerType, T(0), value ^ later.value)

public extension Sum<float>
{
    [mutating] public void add(float a, float b) { value = a.timesPlus(b, value); }
}

#ifndef CPU
struct Partials<let Count : int>
{
    static groupshared float sums[Count];
}

// Adds up each of N sums over a team of neighbouring threads, for its first thread alone. A team
// has Near threads in each of Far subgroups. In each exchange a thread hands half of its sums over,
// and so it takes a third of the instructions of `reduceAcross`. Room is a power of two above N.
public void sumForFirst<
    let N : int, let Room : int, let Near : int, let Far : int, let Teams : int>(
    inout Sum<float> states[N], int thread)
{
    float own[Room] = {};
    [unroll] for (int i = 0; i < N; i++) own[i] = states[i].value;
    [unroll] for (int apart = Near / 2; apart > 0; apart /= 2)
    {
        let kept = Room * apart / Near;
        let isUpper = (thread & apart) != 0;
        if (kept == 0) own[0] += shuffle(own[0], thread ^ apart);
        [unroll] for (int i = 0; i < Room / 2; i++)
        {
            if (i >= kept) continue;
            let lower = own[i];
            let upper = own[(i + kept) % Room];
            own[i] = (isUpper ? upper : lower) + shuffle(isUpper ? lower : upper, thread ^ apart);
        }
    }
    typealias Board = Partials<Teams * Far * Room>;
    let first = uint(thread) * Room / Near;
    [unroll] for (int i = 0; i < (Room + Near - 1) / Near; i++)
        if (uint(thread) * Room % Near == 0) Board.sums[first + i] = own[i];
    GroupMemoryBarrierWithGroupSync();
    let member = uint(thread) % (Near * Far);
    let start = uint(thread) / (Near * Far) * Far * Room;
    let isShared = Far > 1 && N * Far > 32;  // One thread would take longer than a barrier.
    if (isShared)
    {
        for (var at = start + member; at < start + N; at += Near * Far)
            [unroll] for (int far = 1; far < Far; far++)
                Board.sums[at] += Board.sums[at + far * Room];
        GroupMemoryBarrierWithGroupSync();
    }
    if (member == 0) [unroll] for (int i = 0; i < N; i++)
    {
        states[i].value = Board.sums[start + i];
        [unroll] for (int far = 1; far < Far; far++)
            if (!isShared) states[i].value += Board.sums[start + far * Room + i];
    }
}
#endif

// The first of the greatest elements, or of the least.
public struct Extreme<T : INumber, I : INumber, let Descending : bool> : IMergeable
{
    public T value;
    public I index;

    public static This empty() { return { Descending ? T.lowest() : T.highest(), I.highest() }; }
    public This of(int thread) { return { shuffle(value, thread), shuffle(index, thread) }; }

    public This merge(This later)
    {
        let wins = later.value.outranks(value, Descending);
        let ties = !value.outranks(later.value, Descending) & later.index.outranks(index, false);
        return wins | ties ? later : this;
    }

    [mutating] public void add(T element, I position) { this = merge({ element, position }); }
}

public typealias ArgMax<T : INumber, I : INumber> = Extreme<T, I, true>;
public typealias ArgMin<T : INumber, I : INumber> = Extreme<T, I, false>;

// Mean and variance with no cancellation: Welford's update, and Chan's merge.
public struct Welford<T : IReal & __BuiltinFloatingPointType> : IMergeable
{
    public T mean;
    public T squares;
    public T count;

    public static This empty() { return { T(0), T(0), T(0) }; }

    public This of(int thread)
    {
        return { shuffle(mean, thread), shuffle(squares, thread), shuffle(count, thread) };
    }

    public This merge(This later)
    {
        if (later.count == T(0)) return this;
        if (count == T(0)) return later;
        let delta = later.mean - mean;
        let step = delta * later.count.over(count + later.count);
        return { mean + step, squares + later.squares + delta * step * count, count + later.count };
    }

    [mutating] public void add(T element) { addAs(count + T(1), element); }

    // States that are given one `position` share the division.
    [mutating] public void addAs(T position, T element)
    {
        let delta = element - mean;
        count = position;
        mean = delta.timesPlus(T(1).over(position), mean);
        squares = delta.timesPlus(element - mean, squares);
    }

    // N is a power of two.
    [mutating] public void addAll<let N : int>(T elements[N])
    {
        // Measured from the first, equal elements have exactly no variance.
        var total = T(0);
        [unroll] for (int i = 1; i < N; i++) total += elements[i] - elements[0];
        This own = { total.timesPlus(T(1.0 / N), elements[0]), T(0), T(N) };
        [unroll] for (int i = 0; i < N; i++)
            own.squares = (elements[i] - own.mean).timesPlus(elements[i] - own.mean, own.squares);
        this = merge(own);
    }

    [mutating] public void add(T mean, T squares, T count)
    {
        this = merge({ mean, squares, count });
    }
}

// The maximum, and the sum of exp(element - maximum), in one pass (Milakov and Gimelshein, 2018).
public struct Softmax<T : IReal & __BuiltinFloatingPointType> : IMergeable
{
    public T peak;
    public T sum;

    public static This empty() { return { T.lowest(), T(0) }; }
    public This of(int thread) { return { shuffle(peak, thread), shuffle(sum, thread) }; }

    public This merge(This later)
    {
        let top = peak.larger(later.peak);
        // Equal infinities would give NaN, though a finite maximum may yet come.
        let ratio = peak == later.peak ? T(1) : (peak.smaller(later.peak) - top).exponential();
        return { top, later.peak > peak ? sum * ratio + later.sum : later.sum * ratio + sum };
    }

    [mutating] public void add(T element) { this = merge({ element, T(1) }); }
    [mutating] public void add(T peak, T sum) { this = merge({ peak, sum }); }

    [mutating] public void addAll<let N : int>(T elements[N])
    {
        var top = peak;
        [unroll] for (int i = 0; i < N; i++) top = top.larger(elements[i]);
        let shift = top == T.lowest() ? T(0) : top;
        sum *= (peak - shift).exponential();
        [unroll] for (int i = 0; i < N; i++) sum += (elements[i] - shift).exponential();
        peak = top;
    }
}
