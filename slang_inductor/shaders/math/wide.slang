// Arithmetic at twice the working precision, for the few steps whose errors get amplified.

// For |a| >= |b|, or a = 0.
internal Wide<T> exactSum(T a, T b) {
    let sum = a + b;
    return { sum, b - (sum - a) };
}

// Products of halves do not round, so this needs no fused multiply-add.
internal Wide<T> exactProduct(T a, T b) {
    let product = a * b;
    let a1 = a.upperHalf();
    let b1 = b.upperHalf();
    let a2 = a - a1;
    let b2 = b - b1;
    return { product, fma(a2, b2, fma(a2, b1, fma(a1, b2, fma(a1, b1, -product)))) };
}

// For |a| >= |b|, or a = 0.
internal Wide<T> plus(Wide<T> a, Wide<T> b) {
    let sum = exactSum(a.hi, b.hi);
    return exactSum(sum.hi, sum.lo + (a.lo + b.lo));
}

internal Wide<T> times(Wide<T> a, Wide<T> b) {
    let product = exactProduct(a.hi, b.hi);
    return { product.hi, product.lo + fma(a.hi, b.lo, a.lo * b.hi) };
}

internal Wide<T> widen(T x) { return { x, T(0) }; }
