// Numbers of twice the working precision, for the few steps whose rounding errors get amplified.
implementing math;

namespace math {

// The unevaluated sum hi + lo, in which lo is at most a few ulp of hi.
internal struct Wide<T : Real> {
    T hi;
    T lo;

    Wide<T> times(Wide<T> other) {
        let product = exactProduct(hi, other.hi);
        return { product.hi, product.lo + fma(hi, other.lo, lo * other.hi) };
    }

    // For |other| <= |this|, or this = 0.
    Wide<T> plus(Wide<T> other) {
        let sum = exactSum(hi, other.hi);
        return exactSum(sum.hi, sum.lo + (lo + other.lo));
    }
}

// For |a| >= |b|, or a = 0.
internal Wide<T> exactSum<T : Real>(T a, T b) {
    let sum = a + b;
    return { sum, b - (sum - a) };
}

// Products of halves do not round, so this needs no fused multiply-add.
internal Wide<T> exactProduct<T : Real>(T a, T b) {
    let product = a * b;
    let a1 = a.upperHalf();
    let b1 = b.upperHalf();
    let a2 = a - a1;
    let b2 = b - b1;
    return { product, fma(a2, b2, fma(a2, b1, fma(a1, b2, fma(a1, b1, -product)))) };
}

}
