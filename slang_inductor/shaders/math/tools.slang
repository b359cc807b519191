// Small steps that many of the algorithms share.

// Unlike `minimum` and `maximum`, these are one instruction on a CPU. They pass on a NaN in x.
internal T atMost(T x, T limit) { return limit < x ? limit : x; }
internal T atLeast(T x, T limit) { return limit > x ? limit : x; }

// x * 2^n, for |n| up to 2 (MAX_EXPONENT - 1). With x near 1, only the second product rounds.
internal T scale(T x, int n) {
    return x * T.powerOfTwo(n >> 1) * T.powerOfTwo(n - (n >> 1));
}

// As x.significand() and x.exponent(), but right for subnormal numbers too.
internal T decompose(T x, out int exponent) {
    let subnormal = abs(x) < T.powerOfTwo(1 - T.MAX_EXPONENT);
    let normal = x * (subnormal ? T.powerOfTwo(T.DIGITS) : T(1));
    exponent = normal.exponent() - (subnormal ? T.DIGITS : 0);
    return normal.significand();
}

// c[0] + c[1] x + c[2] x^2 + ...
// Unless their comment says otherwise, coefficients are minimax fits of the function it names.
[ForceInline]
internal T polynomial<let N : int>(T x, T c[N]) {
    var sum = c[N - 1];
    [ForceUnroll]
    for (int i = N - 2; i >= 0; i--) sum = fma(sum, x, c[i]);
    return sum;
}
