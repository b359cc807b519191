// The regularised incomplete gamma functions P(a, x) and Q(a, x) = 1 - P(a, x).

// r - 1 - log(r) for r = x / a, without the cancellation near r = 1.
internal T deviance(T a, T x) {
    let excess = math.divide(x - a, a);
    if (excess < T(-0.5) || excess > T(1)) return excess - math.log(math.divide(x, a));
    // log(r) = 2 atanh(t)
    let t = math.divide(excess, T(2) + excess);
    var series = T(0);
    [ForceUnroll]
    for (int k = PER_WIDTH(15, 35); k >= 3; k -= 2) series = series * t * t + T(1.0l / k);
    return t * (excess - T(2) * t * t * series);
}

// The series in Temme's expansion for a large `a`, which converges for |eta| <= 1 and a >= 12.
// `stirling` is gamma(a) over Stirling's approximation of it.
internal T uniformSeries(T a, T eta, out T stirling) {
    // Taylor's coefficients of (eta / (r - 1) - 1) / eta, where eta^2 / 2 = r - 1 - log(r)
    const T taylor[] = {
        T(-1.0l / 3), T(1.0l / 12), T(-2.0l / 135), T(1.0l / 864), T(1.0l / 2835),
        T(-139.0l / 777600), T(1.0l / 25515), T(-2.185448510679992e-06l), T(-1.85406221071516e-06l),
        T(8.296711340953087e-07l), T(-1.7665952736826078e-07l), T(6.707853543401498e-09l),
        T(1.0261809784240309e-08l), T(-4.382036018453353e-09l), T(9.14769958223679e-10l),
        T(-2.5514193994946248e-11l), T(-5.830772132550426e-11l), T(2.4361948020667415e-11l),
        T(-5.0276692801141755e-12l), T(1.1004392031956135e-13l), T(3.371763262400985e-13l),
        T(-1.392388722418162e-13l), T(2.8534893807047445e-14l), T(-5.139111834242572e-16l),
        T(-1.9752288294349442e-15l), T(8.099521156704561e-16l), T(-1.6522531216398162e-16l),
    };
    let inverse = math.divide(T(1), a);
    var next = T(0);
    var afterNext = T(0);
    var sum = T(0);
    [ForceUnroll]
    for (int n = PER_WIDTH(12, 26); n >= 0; n--) {
        let coefficient = taylor[n] + T(n + 2) * inverse * afterNext;
        sum = sum * eta + coefficient;
        afterNext = next;
        next = coefficient;
    }
    stirling = T(1) + afterNext * inverse;
    return sum;
}

// lgamma(1 + a) for 0 <= a <= 1. The quotient undoes the rounding of 1 + a.
internal T lgamma1p(T a) {
    let rounded = math.maximum(T(1) + a, T(1) + PER_WIDTH(0x1p-23, 0x1p-52l));
    return math.divide(math.lgamma(rounded), rounded - T(1)) * a;
}

// x^a e^-x / gamma(a + 1), for a < 12.
internal T poissonTerm(T a, T x) {
    let fraction = a - math.floor(a);
    var gamma = math.exp(lgamma1p(fraction));
    for (var factor = a; factor >= T(1); factor -= T(1)) gamma *= factor;
    let root = math.exp(T(-0.5) * x);  // e^-x underflows before the result does.
    return root == T(0) ? root : math.divide(math.pow(x, a), gamma) * root * root;
}

// P(a, x) / poissonTerm(a, x). It is short if x < 12, or x < a / 3.
internal T lowerSeries(T a, T x) {
    var sum = T(1);
    for (int k = PER_WIDTH(28, 46); k > 0; k--) sum = T(1) + sum * math.divide(x, a + T(k));
    return sum;
}

// Q(a, x) / (a poissonTerm(a, x)), by Legendre's continued fraction, for x >= max(a, 1).
internal T upperFraction(T a, T x) {
    var rest = T(0);
    for (int k = PER_WIDTH(12, 24) + int(PER_WIDTH(20, 90) / float(x)); k > 0; k--)
        rest = T(k) * math.divide(T(k) - a, x - a + T(2 * k + 1) - rest);
    return math.divide(T(1), x - a + T(1) - rest);
}

// Q(a, x) for a < 1 and x < 1, where P may be near 1.
internal T upperSeries(T a, T x) {
    var term = T(1);
    var sum = T(0);
    for (int k = 1; k <= PER_WIDTH(11, 19); k++) {
        term *= math.divide(-x, T(k));
        sum += math.divide(term, a + T(k));
    }
    let exponent = a * math.log(x) - lgamma1p(a);
    return -math.expm1(exponent) - math.exp(exponent) * a * sum;
}

internal T incompleteGamma(T a, T x, bool upper) {
    let whenLower = upper ? T(1) : T(0);  // The result where P is 0
    if (a < T(0) || x < T(0)) return T(NAN);
    if (a == T(0)) return x > T(0) ? T(1) - whenLower : T(NAN);
    if (x == T(0)) return whenLower;
    if (math.isinf(a)) return math.isinf(x) ? T(NAN) : whenLower;
    if (math.isinf(x)) return T(1) - whenLower;
    if (math.isnan(a) || math.isnan(x)) return T(NAN);
    if (upper && a < T(1) && x < T(1)) return upperSeries(a, x);

    T term;
    if (a < T(12)) {
        term = poissonTerm(a, x);
    } else {
        let spread = deviance(a, x);
        let eta = math.copysign(math.sqrt(spread + spread), x - a);
        T stirling;
        let series = uniformSeries(a, eta, stirling);
        const T root = T(2.5066282746310007l);  // sqrt(2 pi)
        term = math.divide(math.exp(-a * spread) * math.rsqrt(a), stirling * root);
        if (math.abs(eta) <= T(1)) {
            let sign = upper ? T(1) : T(-1);
            return T(0.5) * math.erfc(sign * eta * math.sqrt(T(0.5) * a)) + sign * term * series;
        }
    }
    let isLower = x < math.maximum(a, T(1));
    var tail = T(0);
    if (term > T(0)) tail = term * (isLower ? lowerSeries(a, x) : a * upperFraction(a, x));
    return isLower == upper ? T(1) - tail : tail;
}

// A small result is the exponential of a rounded number, so the bound is 32 + 8 |log(result)| ulp.
public T igamma(T a, T x) { return incompleteGamma(a, x, false); }
public T igammac(T a, T x) { return incompleteGamma(a, x, true); }
