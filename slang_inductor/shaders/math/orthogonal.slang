// Orthogonal polynomials by their three-term recurrences. A degree is truncated, and one that is
// negative or not finite gives zero.

internal bool isDegree(T n) { return n > T(-1) && n < T.infinity(); }

// The four kinds differ only in their first degree, which is slope * x + offset.
internal T chebyshev(T x, T degree, T slope, T offset) {
    if (!isDegree(degree)) return T(0);
    let n = trunc(degree);
    let first = slope * x + offset;
    if (abs(x) == T(1)) {  // There the magnitudes grow in equal steps.
        let magnitude = T(1) + n * (first * x - T(1));
        return x < T(0) && fmod(n, T(2)) != T(0) ? -magnitude : magnitude;
    }
    if (n > T(8) && abs(x) < T(1)) {
        let angle = acos(x);
        if (slope == T(1)) return cos(n * angle);
        if (offset == T(0)) return sin((n + T(1)) * angle) / sin(angle);
        if (offset < T(0)) return cos((n + T(0.5)) * angle) / cos(angle * T(0.5));
        return sin((n + T(0.5)) * angle) / sin(angle * T(0.5));
    }
    var previous = T(1);
    var current = first;
    for (int64_t k = 1; T(k) < n && !isnan(current); k++) {
        let next = (x + x) * current - previous;
        previous = current;
        current = next;
    }
    return n == T(0) ? T(1) : current;
}

#define CHEBYSHEV(kind, slope, offset) \
    public T chebyshev_polynomial_##kind(T x, T n) { \
        return chebyshev(x, n, T(slope), T(offset)); \
    } \
    public T shifted_chebyshev_polynomial_##kind(T x, T n) { \
        return chebyshev_polynomial_##kind(x + x - T(1), n); \
    }
CHEBYSHEV(t, 1, 0)
CHEBYSHEV(u, 2, 0)
CHEBYSHEV(v, 2, -1)
CHEBYSHEV(w, 2, 1)

// P[k + 1] = `next`, in terms of P[k] and P[k - 1].
#define RECURRENCE(first, next) \
    if (!isDegree(degree)) return T(0); \
    if (degree < T(1)) return T(1); \
    var previous = T(1); \
    var current = first; \
    for (int64_t step = 1; T(step) < trunc(degree) && !isnan(current); step++) { \
        let k = T(step); \
        let following = next; \
        previous = current; \
        current = following; \
    } \
    return current;

// Eager gives up beyond this degree.
internal bool isTooHigh(T n) { return isDegree(n) && trunc(n) > PER_WIDTH(T(128), T(512)); }

public T hermite_polynomial_h(T x, T degree) {
    if (isTooHigh(degree)) return T.nan();
    RECURRENCE(x + x, (x + x) * current - (k + k) * previous)
}

public T hermite_polynomial_he(T x, T degree) {
    if (isTooHigh(degree)) return T.nan();
    RECURRENCE(x, x * current - k * previous)
}

public T laguerre_polynomial_l(T x, T degree) {
    if (x == T(0) && isDegree(degree)) return T(1);
    RECURRENCE(T(1) - x, divide((k + k + (T(1) - x)) * current - k * previous, k + T(1)))
}

public T legendre_polynomial_p(T x, T degree) {
    if (abs(x) == T(1)) return chebyshev_polynomial_t(x, degree);
    RECURRENCE(x, divide((k + k + T(1)) * x * current - k * previous, k + T(1)))
}
