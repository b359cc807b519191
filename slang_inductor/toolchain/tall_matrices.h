// Slang's preludes tell a matrix's shape from the number of its elements, and know only up to 4x4.

#ifdef SLANG_CUDA_CALL
#define PRELUDES_MATRIX makeMatrix
#else
#define PRELUDES_MATRIX Matrix
#define SLANG_CUDA_CALL
#endif

template <typename T, int ROWS, int COLUMNS, typename... Parts>
SLANG_CUDA_CALL Matrix<T, ROWS, COLUMNS> tallMatrix(Parts... parts) {
    Matrix<T, ROWS, COLUMNS> matrix;
    if constexpr (sizeof...(Parts) <= 1) {  // Of a scalar or another matrix, it is right.
        matrix = PRELUDES_MATRIX<T, ROWS, COLUMNS>(parts...);
    } else if constexpr (sizeof...(Parts) == ROWS * COLUMNS) {
        T elements[] = {T(parts)...};
        for (int at = 0; at < ROWS * COLUMNS; at++)
            ((T*)&matrix.rows[at / COLUMNS])[at % COLUMNS] = elements[at];
    } else {
        static_assert(sizeof...(Parts) == ROWS, "a matrix is made of all its elements or rows");
        Vector<T, COLUMNS> rows[] = {parts...};
        for (int at = 0; at < ROWS; at++) matrix.rows[at] = rows[at];
    }
    return matrix;
}
