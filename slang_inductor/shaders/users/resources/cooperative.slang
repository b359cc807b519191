// Cooperative vectors in plain arithmetic. An optimal layout is rows with no gaps between them.
implementing users_resources;

#define NUMBER __BuiltinArithmeticType
#define REAL __BuiltinFloatingPointType
#define VECTOR si_CoopVec<T, N>
#define EACH(value) \
    { \
        VECTOR result; \
        [ForceUnroll] for (int i = 0; i < N; i++) result.items[i] = value; \
        return result; \
    }

T converted<T : NUMBER, U : NUMBER>(U value) { return __arithmetic_cast<T>(value); }

public struct si_CoopVec<T : NUMBER, let N : int> : IArray<T>, IArithmetic
{
    T items[N];

    public __init() { items = {}; }
    public __init(T value) { fill(value); }
    public __init(int value) { fill(T(value)); }
    public __init(This other) { items = other.items; }
    public __init<U : NUMBER>(si_CoopVec<U, N> other) { copyFrom(other); }

    public __init<each U : NUMBER>(expand each U values)
    {
        static_assert(countof(U) == N, "A CoopVec takes one number, or one for each component.");
        items = {};
        var count = 0;
        expand append(count, each values);
    }

    [mutating] void append<U : NUMBER>(inout int count, U value) { items[count++] = converted<T>(value); }

    [mutating] public void fill(T value) { for (int i = 0; i < N; i++) items[i] = value; }

    [mutating] public void copyFrom<U : NUMBER>(si_CoopVec<U, N> other)
    {
        for (int i = 0; i < N; i++) items[i] = converted<T>(other.items[i]);
    }

    public static This replicate(T value) { return This(value); }
    public int getCount() { return N; }

    public __subscript(int index) -> T
    {
        get { return items[index]; }
        set { items[index] = newValue; }
    }

    public static This load<B : IBytes_>(B buffer, int offset = 0)
        EACH(readBytes<T>(buffer.bytes_(), offset + i * sizeof(T)))

    public void store<B : IWritableBytes_>(B buffer, int offset = 0)
    {
        for (int i = 0; i < N; i++) writeBytes(buffer.bytes_(), offset + i * sizeof(T), items[i]);
    }

    public This add(This other) EACH(items[i] + other.items[i])
    public This sub(This other) EACH(items[i] - other.items[i])
    public This mul(This other) EACH(items[i] * other.items[i])
    public This div(This other) EACH(items[i] / other.items[i])
    public This mod(This other) EACH(items[i] % other.items[i])
    public This neg() EACH(T(0) - items[i])

    // The order is a dictionary's.
    int firstDifference(This other)
    {
        var i = 0;
        while (i < N - 1 && items[i] == other.items[i]) i++;
        return i;
    }

#define COMPARISON(name, op) \
    public bool name(This other) { let i = firstDifference(other); return items[i] op other.items[i]; }
    COMPARISON(equals, ==)
    COMPARISON(lessThan, <)
    COMPARISON(lessThanOrEquals, <=)
}

public VECTOR operator*<T : NUMBER, let N : int>(VECTOR a, T b) EACH(a[i] * b)
public VECTOR operator*<T : NUMBER, let N : int>(T a, VECTOR b) EACH(a * b[i])
public VECTOR min<T : NUMBER, let N : int>(VECTOR a, VECTOR b) EACH(b[i] < a[i] ? b[i] : a[i])
public VECTOR max<T : NUMBER, let N : int>(VECTOR a, VECTOR b) EACH(b[i] > a[i] ? b[i] : a[i])
public VECTOR step<T : REAL, let N : int>(VECTOR edge, VECTOR x) EACH(T(x[i] < edge[i] ? 0 : 1))
public VECTOR fma<T : REAL, let N : int>(VECTOR a, VECTOR b, VECTOR c) EACH(a[i] * b[i] + c[i])
public VECTOR clamp<T : NUMBER, let N : int>(VECTOR x, VECTOR low, VECTOR high)
{
    return min(max(x, low), high);
}

// Pasted, since `users.slang` already has the twins of these names.
#define UNARY(prefix, name) \
    public VECTOR si##prefix##name<T : REAL, let N : int>(VECTOR x) EACH(si##prefix##name(x[i]))
UNARY(_, exp)
UNARY(_, log)
UNARY(_, tanh)
UNARY(_, atan)
UNARY(_fast_, exp)
UNARY(_fast_, log)
UNARY(_fast_, tanh)

#define LOAD(Buffer) \
    public VECTOR si_coopVecLoad<let N : int, T : NUMBER>(Buffer buffer, int offset = 0) \
    { \
        return VECTOR.load(buffer, offset); \
    }
LOAD(si_ByteAddressBuffer)
LOAD(si_RWByteAddressBuffer)
LOAD(si_StructuredBuffer<T>)
LOAD(si_RWStructuredBuffer<T>)

typealias Kind = CoopVecComponentType;
typealias Layout = CoopVecMatrixLayout;

#define EACH_KIND(APPLY) \
    APPLY(Float16, half) APPLY(Float32, float) APPLY(Float64, double) \
    APPLY(SignedInt8, int8_t) APPLY(SignedInt32, int) \
    APPLY(UnsignedInt8, uint8_t) APPLY(UnsignedInt32, uint)

[ForceInline] uint bytesOf(constexpr Kind kind)
{
#define IS_KIND(name, S) kind == Kind.name ||
    static_assert(EACH_KIND(IS_KIND) false, "A CoopVec's numbers may be Float16, Float32, "
        "Float64, or integers of 8 or 32 bits that are not packed.");
#define BYTES(name, S) kind == Kind.name ? sizeof(S) :
    return EACH_KIND(BYTES) 0;
}

[ForceInline] T numberAt<T : NUMBER>(Elements_<uint8_t, 1> bytes, uint offset, constexpr Kind kind)
{
#define READ(name, S) if (kind == Kind.name) return converted<T>(readBytes<S>(bytes, offset));
    EACH_KIND(READ)
    return T(0);
}

// An input is rounded to its interpretation before it is multiplied.
[ForceInline] T interpreted<T : NUMBER, U : NUMBER>(U value, constexpr Kind kind)
{
    if (kind == Kind.SignedInt8 || kind == Kind.UnsignedInt8)
    {
        let least = kind == Kind.SignedInt8 ? -128 : 0;
        return converted<T>(clamp(round(converted<float>(value)), least, least + 255));
    }
#define ROUND(name, S) if (kind == Kind.name) return converted<T>(converted<S>(value));
    EACH_KIND(ROUND)
    return T(0);
}

// For a matrix as it is stored, with `width` columns.
uint offsetOf(int row, int column, int width, Layout layout, uint stride, uint size)
{
    if (layout == Layout.RowMajor) return row * stride + column * size;
    if (layout == Layout.ColumnMajor) return column * stride + row * size;
    return (row * width + column) * size;
}

#define OPERANDS \
    si_CoopVec<U, K> input, constexpr Kind inputKind, B matrix, int start, constexpr Kind kind
#define FORM constexpr Layout layout, constexpr bool transpose, uint stride

// The sums are of the type S.
[ForceInline] si_CoopVec<S, M> product<S : NUMBER, let M : int, let K : int, U : NUMBER, B : IBytes_>(
    OPERANDS, FORM)
{
    let bytes = matrix.bytes_();
    let size = bytesOf(kind) + 0 * bytesOf(inputKind);
    var result = si_CoopVec<S, M>();
    for (int m = 0; m < M; m++)
    {
        for (int k = 0; k < K; k++)
        {
            let offset = transpose ? offsetOf(k, m, M, layout, stride, size)
                                   : offsetOf(m, k, K, layout, stride, size);
            let weight = numberAt<S>(bytes, start + offset, kind);
            result.items[m] = result.items[m] + weight * interpreted<S>(input[k], inputKind);
        }
    }
    return result;
}

[ForceInline]
public si_CoopVec<T, M> si_coopVecMatMul<T : NUMBER, let M : int, let K : int, U : NUMBER, B : IBytes_>(
    OPERANDS, FORM)
{
#define PRODUCT(S) product<S, M, K, U, B>(input, inputKind, matrix, start, kind, layout, transpose, stride)
    if (T is half) return si_CoopVec<T, M>(PRODUCT(float));
    return PRODUCT(T);
}

[ForceInline] public si_CoopVec<T, M> si_coopVecMatMulAdd<
    T : NUMBER, let M : int, let K : int, U : NUMBER, B : IBytes_, C : IBytes_>(
    OPERANDS, C bias, int biasStart, constexpr Kind biasKind, FORM)
{
    var result = si_coopVecMatMul<T, M, K, U, B>(
        input, inputKind, matrix, start, kind, layout, transpose, stride);
    for (int m = 0; m < M; m++)
        result[m] = result[m] + numberAt<T>(bias.bytes_(), biasStart + m * bytesOf(biasKind), biasKind);
    return result;
}

[ForceInline]
public void si_coopVecOuterProductAccumulate<T : NUMBER, let M : int, let N : int, B : IWritableBytes_>(
    si_CoopVec<T, M> a, VECTOR b, B matrix, int start, uint stride, constexpr Layout layout,
    constexpr Kind kind)
{
    static_assert(kind == Kind.Float16 || kind == Kind.Float32, "An outer product is added to Float16 or Float32.");
    let bytes = matrix.bytes_();
    for (int m = 0; m < M; m++)
    {
        for (int n = 0; n < N; n++)
        {
            let offset = start + offsetOf(m, n, N, layout, stride, bytesOf(kind));
            let term = converted<float>(a[m]) * converted<float>(b[n]);
            if (kind == Kind.Float16) addToBytes(bytes, offset, half(term));
            else addToBytes(bytes, offset, term);
        }
    }
}

public void si_coopVecReduceSumAccumulate<T : REAL, let N : int, B : IWritableBytes_>(
    VECTOR v, B buffer, int start)
{
    for (int i = 0; i < N; i++) addToBytes(buffer.bytes_(), start + i * sizeof(T), v[i]);
}
