// The error functions, log-gamma and its derivative.

// e^(a^2) erfc(a) for a >= 0.
internal T erfcxPositive(T a) {
    // (a + 1/2) erfcx(a) - 1/2 in t = (a - 2) / (a + 2), which maps all of a onto [-1, 1]
    const float c32[] = {
        0.1384892, -0.046381913, -0.08301587, 0.082025506, -0.027103316, -0.004014358, 0.004336871,
        0.0006206201, -0.00068879855, -0.00019137825, 7.669245e-05, 3.6318528e-05,
    };
    const double c64[] = {
        0.13848919077626437l, -0.04638191329287301l, -0.0830151988076482l, 0.08202564001672161l,
        -0.02711000049582695l, -0.004017007541229268l, 0.0043613269337242876l,
        0.0006356694831962567l, -0.0007284069269938167l, -0.00022717041751610576l,
        0.00010318329229921296l, 7.551960230924216e-05l, -7.535648067822943e-07l,
        -1.821174110138424e-05l, -6.750335998196229e-06l, 1.8555862273183014e-06l,
        2.619220361690452e-06l, 7.514673433614985e-07l, -3.5592638378014566e-07l,
        -4.1650445242649253e-07l, -1.2751808089255024e-07l, 6.751543497946694e-08l,
        8.340758052119437e-08l, 1.56005617622964e-08l, -2.03064618525206e-08l,
        -9.408408610545152e-09l, 2.025848518510532e-09l, 1.4076644187771736e-09l,
    };
    let bounded = atMost(a, T(0x1p60));
    let t = fma(T(2), divide(bounded, bounded + T(2)), T(-1));
    return divide(T(0.5) + polynomial(t, PER_WIDTH(c32, c64)), a + T(0.5));
}

// 3 ulp.
public T erf(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "erf";
    default:
        // erf(x) / x - 1 in x^2, on [0, 1]
        const float near32[] = {
            0.12837917, -0.3761263, 0.11283618, -0.026855126, 0.005190734, -0.00080307614,
            7.920368e-05,
        };
        const double near64[] = {
            0.12837916709551256l, -0.3761263890318334l, 0.11283791670936467l, -0.02686617064184346l,
            0.005223977595493054l, -0.0008548325412396133l, 0.00012055277964118278l,
            -1.492441053752835e-05l, 1.6443396377910644e-06l, -1.6177682335907429e-07l,
            1.3587246220698982e-08l, -7.549032627456353e-10l,
        };
        let a = abs(x);
#ifdef UNFUSED_FMA
        // The smaller term could be flushed to zero.
        let slope = polynomial(x * x, PER_WIDTH(near32, near64));
        let near = x * x == T(0) ? x * (T(1) + slope) : x * slope + x;
#else
        let near = fma(x, polynomial(x * x, PER_WIDTH(near32, near64)), x);
#endif
#if PER_WIDTH(1, 0)
        // log(erfc(a)) in a - 1, on [1, 4], weighted by erfc(a). It saves two divisions.
        const float far32[] = {
            -1.8496056, -2.638963, -0.8431683, -0.04128295, 0.009495914, -0.0015195127,
            0.000102143335,
        };
        let complement = exp(polynomial(atMost(a, T(4)) - T(1), far32));
#else
        let complement = exp(-a * a) * erfcxPositive(a);
#endif
        return a < T(1) ? near : copysign(T(1) - complement, x);
    }
}

// 5 ulp.
public T erfc(T x) {
    __target_switch {
    case cpp: __intrinsic_asm LIBM(erfc);
    default:
        // Scaled up meanwhile, so that a result near underflow is rounded only once.
        let scaled = expScaled(exactProduct(-x, x), T.DIGITS) * erfcxPositive(abs(x));
        let tail = scaled * T.powerOfTwo(-T.DIGITS);
        return x < T(0) ? T(2) - tail : tail;
    }
}

// 4 ulp.
public T erfcx(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "erfcx";
    default:
        let positive = erfcxPositive(abs(x));
        return x < T(0) ? expScaled(exactProduct(x, x), 1) - positive : positive;
    }
}

// 5 ulp.
public T erfinv(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "erfinv";
    default:
        let a = abs(x);
        if (!(a < T(1))) return a == T(1) ? x * T.infinity() : T.nan();
        // erfinv(a) / w in w = sqrt(-log(1 - a^2)), on [0, 6.1]
        const T guess[] = {
            0.8856061, -0.0005343355, 0.015175589, -0.0035831202, 0.000248521,
        };
        let w = sqrt(abs(log((T(1) - a) * (T(1) + a))));
        var y = w * polynomial(w, guess);
        // Each of Halley's steps triples the digits.
        for (int i = 0; i < (IS_FLOAT ? 2 : 3); i++) {
            let excess = a < T(0.75) ? erf(y) - a : T(1) - a - erfc(y);
            let step = excess * exp(y * y) * T(0.886226925452758l);
            y -= divide(step, fma(y, step, T(1)));
        }
        return copysign(y, x);
    }
}

// The quantile of the normal distribution. 8 ulp.
public T ndtri(T p) {
    const T root2 = T(1.4142135623730951l);
    let tail = p < T(0.5) ? p : T(1) - p;
    if (tail == T(0)) return copysign(T.infinity(), p - T(0.5));
    if (tail >= T(0.25)) return root2 * erfinv(p + p - T(1));
    // Newton's steps on log(erfc(y)), which is concave, so that they close in from above.
    let goal = log(tail + tail);
    var y = sqrt(-goal);
    for (int i = 0; i < (IS_FLOAT ? 4 : 5); i++) {
        let scaled = erfcxPositive(y);
        y += (log(scaled) - fma(y, y, goal)) * scaled * T(0.886226925452758l);
    }
    return copysign(root2 * y, p - T(0.5));
}

internal T lgammaPositive(T x) {
    if (x >= T(8)) {
        // x (lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2) in 1 / x^2
        const float stirling32[] = { 0.083333276, -0.0027626508 };
        const double stirling64[] = {
            0.0833333333333331l, -0.0027777777773628103l, 0.00079365057768509l,
            -0.000595189836662816l, 0.0008364674722146285l, -0.0016336233782454478l,
        };
        let inverse = divide(T(1), x);
        let series = polynomial(inverse * inverse, PER_WIDTH(stirling32, stirling64));
        let small = fma(inverse, series, T(0.4189385332046727l));
        return fma(x - T(0.5), log(x) - T(1), small);
    }
    // gamma(x + 1) = x gamma(x) moves the argument to t + 2, in [1, 3].
    var t = x - T(2);
    var product = T(1);
    for (; t > T(1); t -= T(1)) product *= t + T(1);
    // lgamma(t + 2) / (t (t + 1)) on [-1, 1]. Dividing out the zeros keeps them accurate.
    const float c32[] = {
        0.42278433, -0.1003173, 0.032965362, -0.012384343, 0.0049954737, -0.0021059418,
        0.00092502707, -0.00041620727, 0.00017152097, -6.2123225e-05, 3.9260478e-05, -3.5116125e-05,
        1.3654887e-05,
    };
    const double c64[] = {
        0.42278433509846713l, -0.10031730167435392l, 0.032965000621157675l, -0.01238419219337179l,
        0.004998641164582688l, -0.0021081308339320403l, 0.000915376925047576l,
        -0.0004057073980504682l, 0.00018255260353442743l, -8.309511920819926e-05l,
        3.816915939080193e-05l, -1.7661734219482886e-05l, 8.220864344294494e-06l,
        -3.8470149618370584e-06l, 1.8124969214782119e-06l, -8.54076806909096e-07l,
        3.936354432132957e-07l, -1.8885466452920467e-07l, 1.0736444400346634e-07l,
        -4.839176581236505e-08l, 2.9300084467290303e-09l, -4.098568701725824e-09l,
        1.8005272719458607e-08l, -7.0045058995242985e-09l, -4.952466343057625e-09l,
        1.8009212433519238e-09l, 1.6746046462199602e-09l, -7.17291758300231e-10l,
    };
    let below = x < T(1);
    if (below) t = x - T(1);
    let reduced = t * (below ? x : t + T(1)) * polynomial(t, PER_WIDTH(c32, c64));
    let steps = log(below ? x : product);
    return below ? reduced - steps : reduced + steps;
}

// 6 ulp for x > 0. The negative axis has zeros, so there the bound is 16 ulp of max(|result|, 1).
public T lgamma(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "lgamma";
    // Plain lgamma writes the global `signgam`, which threads would contend for.
    case cpp: __intrinsic_asm R"([](auto x) {
        int sign;
        return decltype(x)(__builtin_lgamma_r(x, &sign));
    }($0))";
    default:
        let direct = lgammaPositive(abs(x));
        if (x > -T.powerOfTwo(-T.DIGITS)) return direct;
        if (x == floor(x)) return T.infinity();
        // gamma(x) gamma(-x) = -pi / (x sin(pi x))
        let halves = round(x + x);
        let sine = sinReduced(fma(halves, T(-0.5), x) * T(PI), int(halves != T(2) * round(x)));
        return -log(abs(x * sine) * T(1.0l / PI)) - direct;
    }
}

internal T digammaPositive(T x) {
    // digamma(x) = digamma(x + 1) - 1 / x. The smallest terms are added first.
    const int steps = PER_WIDTH(4, 10);
    var passed = T(0);
    for (int k = steps - 1; k >= 0; k--) passed += divide(T(1), x + T(k));
    // The asymptotic series, whose coefficients are B(2 k) / (2 k)
    const T series[] = {
        T(1.0l / 12), T(-1.0l / 120), T(1.0l / 252), T(-1.0l / 240), T(1.0l / 132),
        T(-691.0l / 32760), T(1.0l / 12),
    };
    let inverse = divide(T(1), x + T(steps));
    let small = inverse * fma(inverse, polynomial(inverse * inverse, series), T(0.5));
    return log(x + T(steps)) - passed - small;
}

// It has zeros, so the bound is 16 ulp of max(|result|, log(2 + |x|)).
public T digamma(T x) {
    if (x == T(0)) return copysign(T.infinity(), -x);
    if (!(x < T(0))) return digammaPositive(x);
    if (x == floor(x)) return T.nan();
    // digamma(1 - x) - digamma(x) = pi / tan(pi x)
    let halves = round(x + x);
    let angle = fma(halves, T(-0.5), x) * T(PI);
    let quadrant = int(halves != T(2) * round(x));
    let cotangent = divide(sinReduced(angle, quadrant + 1), sinReduced(angle, quadrant));
    return digammaPositive(T(1) - x) - T(PI) * cotangent;
}
