// Bessel's J, Y and K, and Airy's Ai. Near zero each is a power series. Further out each is an
// exponential or a wave, times one slowly varying function.

// sqrt(2 z / pi) e^z K(order, z), which tends to 1. For |z| + Re z >= 2.
// It is Miller's backward recurrence on the confluent functions U(order + 1/2 + k, 2 order + 1,
// 2 z), whose weighted sum is known. `ratio` is that of a term to the one before.
internal Complex<T> envelope(T order, T re, T im) {
    let z = Complex<T>(math.minimum(re, T(0x1p60)), math.maximum(im, T(-0x1p60)));
    let reach = float(z.re + z.re - z.im);
    let terms = PER_WIDTH(5, 12) + (reach > 1 ? int(PER_WIDTH(48, 280) / reach) : 0);
    var ratio = Complex<T>(T(0), T(0));
    var rest = ratio;  // The sum, less its leading 1
    for (int step = terms; step > 0; step--) {
        let k = T(step);
        let a = T(2) * (k + z.re) - (k + T(1)) * ratio.re;
        let b = T(2) * z.im - (k + T(1)) * ratio.im;
        let scale = math.divide((k - T(0.5)) * (k - T(0.5)) - order * order, k * (a * a + b * b));
        ratio = { a * scale, -b * scale };
        let sum = T(1) + rest.re;
        rest = { ratio.re * sum - ratio.im * rest.im, ratio.re * rest.im + ratio.im * sum };
    }
    let sum = T(1) + rest.re;
    let scale = math.divide(T(1), sum * sum + rest.im * rest.im);
    return { sum * scale, -rest.im * scale };
}

// sqrt(2) e^(i (x - pi / 4)) envelope(-i x). Shifting x itself would round it.
internal Complex<T> wave(T order, T x) {
    let slow = envelope(order, T(0), -x);
    let sine = math.sin(x);
    let cosine = math.cos(x);
    let re = cosine + sine;
    let im = sine - cosine;
    return { re * slow.re - im * slow.im, re * slow.im + im * slow.re };
}

// For 0 <= x <= 2 and an order of 0 or 1. With a sign of -1, `re` is J and `im` is pi Y / 2.
// With a sign of 1, they are I, and K times -1 for order 0.
internal Complex<T> besselSeries(int order, T sign, T x) {
    var term = order == 0 ? T(1) : T(0.5) * x;
    var harmonic = T(0.5) * T(order);  // The mean of the harmonic numbers of k and k + order
    var plain = term;
    var weighted = term * harmonic;
    for (int k = 1; k <= PER_WIDTH(7, 12); k++) {
        let inverse = math.divide(T(1), T(k * (k + order)));
        term *= sign * T(0.25) * x * x * inverse;
        harmonic += (T(k) + T(0.5) * T(order)) * inverse;
        plain += term;
        weighted += term * harmonic;
    }
    if (x == T(0)) return { plain, order == 0 ? T(-INFINITY) : sign * T(INFINITY) };
    let pole = order == 0 ? T(0) : math.divide(sign, x);
    const T offset = T(EULER_GAMMA - 0.6931471805599453l);
    return { plain, (math.log(x) + offset) * plain - weighted + pole };
}

// J + i Y, for x >= 0.
internal Complex<T> hankel(int order, T x) {
    if (x < T(2)) {
        let near = besselSeries(order, T(-1), x);
        return { near.re, near.im * T(2.0l / PI) };
    }
    let far = wave(T(order), x);
    let size = math.rsqrt(x) * T(0.5641895835477563l);  // 1 / sqrt(pi)
    if (order == 0) return { far.re * size, far.im * size };
    return { far.im * size, -far.re * size };
}

// They have zeros, so the bound is 8 ulp of max(|result|, 1 / sqrt(|x|)) beyond |x| = 1/2, and of
// the result before.
public T bessel_j0(T x) { return hankel(0, math.abs(x)).re; }
public T bessel_j1(T x) { return hankel(1, math.abs(x)).re * (x < T(0) ? T(-1) : T(1)); }
public T bessel_y0(T x) { return x < T(0) ? T(NAN) : hankel(0, x).im; }
public T bessel_y1(T x) { return x < T(0) ? T(NAN) : hankel(1, x).im; }

// K(order, x) * e^x if `scaled`, and else K(order, x).
internal T besselK(int order, T x, bool scaled) {
    if (!(x >= T(0))) return T(NAN);
    if (x < T(1)) {
        let near = besselSeries(order, T(1), x).im;
        return (order == 0 ? -near : near) * (scaled ? math.exp(x) : T(1));
    }
    let size = math.rsqrt(x) * T(1.2533141373155003l);  // sqrt(pi / 2)
    let far = envelope(T(order), x, T(0)).re * size;
    return scaled ? far : far * math.exp(-x);
}

// 8 ulp each.
public T modified_bessel_k0(T x) { return besselK(0, x, false); }
public T modified_bessel_k1(T x) { return besselK(1, x, false); }
public T scaled_modified_bessel_k0(T x) { return besselK(0, x, true); }
public T scaled_modified_bessel_k1(T x) { return besselK(1, x, true); }

// The phase, or the exponent, 2/3 |x|^(3/2) is rounded. So the bound is 16 + 2 |x|^(3/2) ulp, of
// the result for x > 0 and otherwise of the wave's height.
public T airy_ai(T x) {
    if (math.isinf(x)) return T(NAN);  // As eager has it
    if (x > T(-2.1) && x < T(1.32)) {
        // Two solutions of y'' = x y, in steps of x^3
        var even = T(0.3550280538878172l);  // Ai(0)
        var odd = T(-0.2588194037928068l) * x;  // Ai'(0) x
        var sum = even + odd;
        for (int k = 3; k <= PER_WIDTH(24, 39); k += 3) {
            even *= math.divide(x * x * x, T(k * (k - 1)));
            odd *= math.divide(x * x * x, T(k * (k + 1)));
            sum += even + odd;
        }
        return sum;
    }
    let root = math.sqrt(math.abs(x));
    let phase = math.abs(x) * root * T(2.0l / 3);
    let size = math.rsqrt(root);
    const T third = T(1.0l / 3);
    if (x < T(0)) return wave(third, phase).re * size * T(0.3989422804014327l);  // 1 / sqrt(2 pi)
    return envelope(third, phase, T(0)).re * size * T(0.28209479177387814l) * math.exp(-phase);
}
