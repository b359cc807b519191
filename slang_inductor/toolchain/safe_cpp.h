// Integer division that is defined for all operands, as in `integer.slang`: x / 0 is 0, x % 0 is x,
// and the lowest number over -1 wraps.
// `safe_cpp.py` writes `a / b` as `a / CheckedDivision() / b`, which needs no parser.

#ifndef SLANG_CUDA_CALL
#define SAFE static inline constexpr
#else
#define SAFE __device__ __forceinline__ constexpr
#endif

template <typename T> struct IsWhole { static constexpr bool value = false; };
#define WHOLE(T) template <> struct IsWhole<T> { static constexpr bool value = true; };
WHOLE(char) WHOLE(signed char) WHOLE(short) WHOLE(int) WHOLE(long) WHOLE(long long)
WHOLE(unsigned char) WHOLE(unsigned short) WHOLE(unsigned) WHOLE(unsigned long)
WHOLE(unsigned long long)

// The type of the components of a vector, a matrix or a scalar.
template <typename T> auto component_of(T* vector, int) -> decltype(vector->x);
template <typename T> auto component_of(T* matrix, int) -> decltype(matrix->rows[0].x);
template <typename T> T component_of(T* scalar, long);

template <bool REMAINDER, typename T>
SAFE T whole_division(T a, T b) {
    if (b == 0) return REMAINDER ? a : 0;
    if (b < 0 && b == T(-1)) return REMAINDER ? 0 : T(0 - (unsigned long long)a);
    return REMAINDER ? a % b : a / b;
}

template <bool REMAINDER, typename Result, typename A, typename B>
SAFE Result safe_division(A a, B b) {
    using T = decltype(component_of((Result*)nullptr, 0));
    if constexpr (IsWhole<Result>::value) {
        return whole_division<REMAINDER, Result>(a, b);
    } else if constexpr (IsWhole<T>::value) {
        Result result = {};
        for (unsigned i = 0; i < sizeof(Result) / sizeof(T); i++)  // One operand may be a scalar.
            ((T*)&result)[i] = whole_division<REMAINDER, T>(
                ((T*)&a)[i % (sizeof(A) / sizeof(T))], ((T*)&b)[i % (sizeof(B) / sizeof(T))]);
        return result;
    } else if constexpr (REMAINDER) {
        return a % b;
    } else {
        return a / b;
    }
}

struct CheckedDivision {};
template <typename T> struct CheckedDividend { T value; };

#define CHECKED(op, REMAINDER) \
    template <typename A> \
    SAFE CheckedDividend<A> operator op(A a, CheckedDivision) { return {a}; } \
    template <typename A, typename B> \
    SAFE auto operator op(CheckedDividend<A> a, B b) { \
        return safe_division<REMAINDER, decltype(a.value op b)>(a.value, b); \
    }
CHECKED(/, false)
CHECKED(%, true)

// Slang takes a matrix's row as `matrix->rows + (i)`, which `safe_cpp.py` gives a middle term too.
struct CheckedRow {};
template <typename Row, size_t COUNT> struct CheckedRows { Row* first; };

template <typename Row, size_t COUNT>
SAFE CheckedRows<Row, COUNT> operator+(Row (&rows)[COUNT], CheckedRow) { return {rows}; }
template <typename Row, size_t COUNT, typename Index>
SAFE Row* operator+(CheckedRows<Row, COUNT> rows, Index index) {
    return rows.first + (size_t(index) < COUNT ? index : 0);
}

#undef SAFE
#undef WHOLE
#undef CHECKED
