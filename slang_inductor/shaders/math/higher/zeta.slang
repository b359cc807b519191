// Hurwitz's zeta function: the sum of (q + k)^-s over k >= 0.

// For q > 0. Some terms are added, and Euler and Maclaurin give the rest.
internal T zetaPositive(T s, T q) {
    const int steps = PER_WIDTH(5, 10);
    // B(2 k) / (2 k)!
    const T bernoulli[] = {
        T(1.0l / 12), T(-1.0l / 720), T(1.0l / 30240), T(-1.0l / 1209600), T(1.0l / 47900160),
        T(-691.0l / 1307674368000.0l), T(1.0l / 74724249600.0l), T(-3617.0l / 1.067062284288e16l),
    };
    let inverse = math.divide(T(1), q + T(steps));
    var series = T(0);
    [ForceUnroll]
    for (int k = PER_WIDTH(4, 7); k >= 0; k--) {
        let growth = (s + T(2 * k + 1)) * inverse * (s + T(2 * k + 2)) * inverse;
        series = bernoulli[k] + growth * series;
    }
    let factor = math.divide(T(1), s - T(1)) + inverse * (T(0.5) + s * inverse * series);
    let power = math.pow(q + T(steps), T(1) - s);
    var sum = power == T(0) ? T(0) : power * factor;
    for (int k = steps - 1; k >= 0; k--) sum += math.pow(q + T(k), -s);
    return sum;
}

// Each q + k is rounded, so the bound is 8 + s ulp, of the sum of the terms' magnitudes.
public T zeta(T s, T q) {
    if (s == T(1)) return T(INFINITY);
    if (s < T(1)) return T(NAN);
    if (q <= T(0) && q == math.floor(q)) return T(INFINITY);
    if (q < T(0) && s != math.floor(s)) return T(NAN);
    // The negative terms, however many, are the difference of two more sums.
    let sign = math.fmod(s, T(2)) == T(1) ? T(-1) : T(1);
    let first = q < T(0) ? q - math.floor(q) : q;
    var sum = T(0);
    for (int i = 0; i < (q < T(0) ? 3 : 1); i++) {
        let part = zetaPositive(s, i == 0 ? first : i == 1 ? math.ceil(q) - q : T(1) - q);
        sum += i == 0 ? part : i == 1 ? sign * part : -sign * part;
    }
    return sum;
}
