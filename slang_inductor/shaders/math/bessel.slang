// Modified Bessel functions of the first kind, and the first spherical one.

// I(ORDER, a) * e^(-a) if `scaled`, and else I(ORDER, a), for a >= 0.
internal T besselI<let ORDER : int>(T a, bool scaled) {
    // Where the power series gets long, the asymptotic one has reached the working precision.
    let near = a < PER_WIDTH(T(9), T(20));
    let step = near ? T(0.25) * a * a : divide(T(0.125), a);
    var sum = T(1);
    [ForceUnroll]
    for (int k = PER_WIDTH(16, 35); k > 0; k--) {
        let power = T(1) / T(k * (k + ORDER));
        let asymptotic = T((2 * k - 1) * (2 * k - 1) - 4 * ORDER * ORDER) / T(k);
        sum = fma(step * (near ? power : asymptotic), sum, T(1));
    }
    if (near) return (ORDER == 0 ? sum : T(0.5) * a * sum) * (scaled ? exp(-a) : T(1));
    let damped = sum * T(0.3989422804014327l) * rsqrt(a);  // 1 / sqrt(2 pi)
    let root = exp(T(0.5) * a);  // e^a overflows before the result does.
    return scaled ? damped : root * damped * root;
}

// 16 ulp each.
public T i0(T x) { return besselI<0>(abs(x), false); }
public T i0e(T x) { return besselI<0>(abs(x), true); }
public T i1(T x) { return besselI<1>(abs(x), false) * (x < T(0) ? T(-1) : T(1)); }
public T i1e(T x) { return besselI<1>(abs(x), true) * (x < T(0) ? T(-1) : T(1)); }

// 4 ulp.
public T spherical_bessel_j0(T x) { return x == T(0) ? T(1) : isinf(x) ? T(0) : divide(sin(x), x); }
