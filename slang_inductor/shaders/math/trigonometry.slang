// Circular functions, accurate for every finite argument, and their inverses.
//
// The CPU does not use libm's double sin, cos and tan: glibc's reduction can be 8 ulp off.

// Payne and Hanek's reduction, for a >= 1/2: a * 2 / pi modulo 4, in fixed point.
#if PER_WIDTH(1, 0)
// Drivers inline it at every use, so for floats it is short and has no branch.
internal float reduceExactly(float a, out int quadrant) {
    // The digits of 2 / pi, after 32 zeros. Those before `first` add only multiples of 4.
    uint words[] = {
        0, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041, 0xfe5163ab,
    };
    let first = uint(a.exponent() + 7);
    [ForceUnroll] for (int i = 0; i < 4; i++) words[i] = first >= 128 ? words[i + 4] : words[i];
    [ForceUnroll] for (int i = 0; i < 5; i++) words[i] = (first & 64) != 0 ? words[i + 2] : words[i];
    [ForceUnroll] for (int i = 0; i < 4; i++) words[i] = (first & 32) != 0 ? words[i + 1] : words[i];
    [ForceUnroll] for (int i = 0; i < 3; i++)
        words[i] = words[i] << (first & 31) | words[i + 1] >> 1 >> (31 - (first & 31));

    let significand = asuint(a) & 0x7fffff | 0x800000;
    let middle = uint64_t(significand) * words[1] + productHigh(significand, words[2]);
    let high = significand * words[0] + uint(middle >> 32);
    quadrant = int((high + (1u << 29)) >> 30);

    // What is left is a signed fraction of a quadrant, with up to 30 leading zeros.
    let flip = uint(int(high << 2) >> 31);
    let upper = (high << 2 | uint(middle) >> 30) ^ flip;
    let zeros = uint(31 - float(upper | 1).exponent());
    let fraction = upper << zeros | (uint(middle) << 2 ^ flip) >> 1 >> (31 - zeros);
    let angle = float(productHigh(fraction, 0xc90fdaa2)) * float.powerOfTwo(-31 - int(zeros));
    return flip != 0 ? -angle : angle;
}
#else
internal T reduceExactly(T a, out int quadrant) {
    int exponent;
    let significand = integerSignificand(a, exponent);
    // Digits of 2 / pi before this one add only multiples of 4. The next 192 are enough.
    let first = exponent + 126;
    let word = first >> 6;
    let offset = first & 63;
    let second = twoOverPi(word + 1);
    let third = twoOverPi(word + 2);
    let upper = shiftLeft(twoOverPi(word), second, offset);
    let middle = shiftLeft(second, third, offset);
    let lower = shiftLeft(third, twoOverPi(word + 3), offset);

    let partial = significand * middle;
    let low = partial + multiplyHigh(significand, lower);
    var high = significand * upper + multiplyHigh(significand, middle) + (low < partial ? 1 : 0);
    quadrant = int((high + (1ull << 61)) >> 62);

    // What is left is a signed fraction of a quadrant, with up to 62 leading zeros.
    let negative = int64_t(high << 2) < 0;
    let flip = negative ? ~0ull : 0ull;
    high = shiftLeft(high, low, 2) ^ flip;
    let zeros = 63 - float(high | 1).exponent();
    let fraction = shiftLeft(high, (low << 2) ^ flip, zeros);
    let quarterPi = 0xc90fdaa22168c235ull;
    let angle = T(multiplyHigh(fraction, quarterPi)) * T.powerOfTwo(-63 - zeros);
    return negative ? -angle : angle;
}
#endif

// Finds r in [-pi/4, pi/4] such that a = quadrant * pi/2 + r, modulo 2 pi. For a >= 0.
internal T reduceByHalfPi(T a, out int quadrant) {
    // pi/2 in three parts. The first two have DIGITS / 2 digits, so these products are exact.
    let n = round(a * T(2.0l / PI));
    var r = fma(-n, PER_WIDTH(1.5708008, 1.5707963407039642l), a);
    r = fma(-n, PER_WIDTH(-4.4107437e-06, -1.3909067675399456e-08l), r);
    r = fma(-n, PER_WIDTH(-4.371139e-08, 6.123233995736766e-17l), r);
    quadrant = int(n);
#ifdef REORDERS_FLOATS
    let isExact = n == T(0);
#else
    let isExact = and(n < T.powerOfTwo(T.DIGITS / 2), abs(r) >= n * T.powerOfTwo(4 - T.DIGITS));
#endif
    if (!isExact) r = reduceExactly(a, quadrant);
    return a < T.infinity() ? r : T.nan();
}

// sin(quadrant * pi/2 + r) for |r| <= pi/4.
internal T sinReduced(T r, int quadrant) {
    // (sin(r) - r) / r^3 in z = r^2
    const float sin32[] = { -0.16666655, 0.008332188, -0.00019517995 };
    const double sin64[] = {
        -0.1666666666666663l, 0.008333333333321796l, -0.00019841269829291966l,
        2.755731350634454e-06l, -2.5050728112920758e-08l, 1.5895006078499284e-10l,
    };
    // (cos(r) - 1 + r^2 / 2) / r^4 in z = r^2
    const float cos32[] = { 0.041666646, -0.0013887301, 2.4430661e-05 };
    const double cos64[] = {
        0.041666666666666595l, -0.0013888888888873303l, 2.4801587288946965e-05l,
        -2.7557314191771984e-07l, 2.087570070459994e-09l, -1.1358443604832284e-11l,
    };
    let z = r * r;
    let sine = fma(r * z, polynomial(z, PER_WIDTH(sin32, sin64)), r);
    let cosine = fma(z, fma(z, polynomial(z, PER_WIDTH(cos32, cos64)), T(-0.5)), T(1));
    let result = (quadrant & 1) == 0 ? sine : cosine;
    return (quadrant & 2) == 0 ? result : -result;
}

// 2 ulp.
public T sin(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "sin";
#if PER_WIDTH(1, 0)
    case cpp: __intrinsic_asm LIBM(sin);
#endif
    default:
        int quadrant;
        let r = reduceByHalfPi(abs(x), quadrant);
        return sinReduced(r, signbit(x) ? quadrant + 2 : quadrant);
    }
}

// 2 ulp.
public T cos(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "cos";
#if PER_WIDTH(1, 0)
    case cpp: __intrinsic_asm LIBM(cos);
#endif
    default:
        int quadrant;
        let r = reduceByHalfPi(abs(x), quadrant);
        return sinReduced(r, quadrant + 1);
    }
}

// 4 ulp.
public T tan(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "tan";
#if PER_WIDTH(1, 0)
    case cpp: __intrinsic_asm LIBM(tan);
#endif
    default:
        int quadrant;
        let r = reduceByHalfPi(abs(x), quadrant);
        let result = divide(sinReduced(r, quadrant), sinReduced(r, quadrant + 1));
        return signbit(x) ? -result : result;
    }
}

// 3 ulp.
public T atan2(T y, T x) {
    __target_switch {
    case cuda: __intrinsic_asm "atan2";
    case cpp: __intrinsic_asm LIBM(atan2);
    default:
        if (isnan(x) || isnan(y)) return x + y;
        let steep = abs(y) > abs(x);
        var rise = abs(steep ? x : y);
        var run = abs(steep ? y : x);
        // The angle is eighths * pi/4 + atan(t), with |t| <= 1/2.
        var eighths = T(0);
        if (rise + rise > run || isinf(rise)) {
            let shrink = run > T(1) ? T(0.5) : T(1);
            let sum = rise * shrink + run * shrink;
            rise = rise == run ? T(0) : (rise - run) * shrink;
            run = sum;
            eighths = T(1);
        }
        var t = run == T(0) ? T(0) : divide(rise, run);
        if (steep) eighths = T(2) - eighths;
        if (signbit(x)) eighths = T(4) - eighths;
        if (steep != signbit(x)) t = -t;

        // (atan(t) - t) / t^3 in z = t^2
        const float c32[] = { -0.33333236, 0.19994293, -0.14175822, 0.101638965, -0.051389832 };
        const double c64[] = {
            -0.33333333333332993l, 0.1999999999990567l, -0.1428571427659177l, 0.1111111066789632l,
            -0.09090896437352448l, 0.07692076737760571l, -0.06663837769794569l,
            0.05858472489002075l, -0.05122737188783326l, 0.041884559979242224l,
            -0.027464836066362894l, 0.010136854623062845l,
        };
        let z = t * t;
        let tail = eighths * PER_WIDTH(1.5695824e-07, 3.061616997868383e-17l);
        let head = PER_WIDTH(0.785398, 0.7853981633974483l);
        let small = t + fma(t * z, polynomial(z, PER_WIDTH(c32, c64)), tail);
        return copysign(fma(eighths, head, small), y);
    }
}

// 2 ulp.
public T atan(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "atan";
    case cpp: __intrinsic_asm LIBM(atan);
    default: return atan2(x, T(1));
    }
}

// sqrt(1 - x^2)
internal T otherLeg(T x) {
    let square = exactProduct(x, x);
    return sqrt(T(1) - square.hi - square.lo);
}

// 3 ulp.
public T asin(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "asin";
    case cpp: __intrinsic_asm LIBM(asin);
    default: return atan2(x, otherLeg(x));
    }
}

// 3 ulp.
public T acos(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "acos";
    case cpp: __intrinsic_asm LIBM(acos);
    default: return atan2(otherLeg(x), x);
    }
}
