// Circular functions, accurate for every finite argument, and their inverses.
implementing math;

public namespace math {

internal static const double PI = 3.141592653589793l;

// 64 digits of 2 / pi at a time. Word 2 is the first after the point. A table would cost each
// thread a private copy on some drivers.
internal uint64_t twoOverPi(int word) {
    switch (word) {
    case 2: return 0xa2f9836e4e441529ull;
    case 3: return 0xfc2757d1f534ddc0ull;
    case 4: return 0xdb6295993c439041ull;
    case 5: return 0xfe5163abdebbc561ull;
    case 6: return 0xb7246e3a424dd2e0ull;
    case 7: return 0x06492eea09d1921cull;
    case 8: return 0xfe1deb1cb129a73eull;
    case 9: return 0xe88235f52ebb4484ull;
    case 10: return 0xe99c7026b45f7e41ull;
    case 11: return 0x3991d639835339f4ull;
    case 12: return 0x9c845f8bbdf9283bull;
    case 13: return 0x1ff897ffde05980full;
    case 14: return 0xef2f118b5a0a6d1full;
    case 15: return 0x6d367ecf27cb09b7ull;
    case 16: return 0x4f463f669e5fea2dull;
    case 17: return 0x7527bac7ebe5f17bull;
    case 18: return 0x3d0739f78a5292eaull;
    case 19: return 0x6bfb5fb11f8d5d08ull;
    case 20: return 0x56033046fc7b6babull;
    default: return 0;
    }
}

// The upper half of the 128-bit product.
internal uint64_t multiplyHigh(uint64_t a, uint64_t b) {
    let a0 = uint64_t(uint(a));
    let a1 = a >> 32;
    let b0 = uint64_t(uint(b));
    let b1 = b >> 32;
    let middle = a1 * b0 + (a0 * b0 >> 32);
    return a1 * b1 + (middle >> 32) + ((a0 * b1 + uint(middle)) >> 32);
}

// The upper half of the 128-bit number (high, low), shifted left by 0 to 63.
internal uint64_t shiftLeft(uint64_t high, uint64_t low, int count) {
    return high << count | low >> 1 >> (63 - count);
}

// Payne and Hanek's reduction, for a >= 1/2: a * 2 / pi modulo 4, in fixed point.
internal T reduceExactly<T : Real>(T a, out int quadrant) {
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

// Finds r in [-pi/4, pi/4] such that a = quadrant * pi/2 + r, modulo 2 pi. For a >= 0.
internal T reduceByHalfPi<T : Real>(T a, out int quadrant) {
    // pi/2 in three parts. The first two have DIGITS / 2 digits, so these products are exact.
    let n = round(a * T.of(2.0l / PI));
    var r = fma(-n, perWidth<T>(1.5708008, 1.5707963407039642l), a);
    r = fma(-n, perWidth<T>(-4.4107437e-06, -1.3909067675399456e-08l), r);
    r = fma(-n, perWidth<T>(-4.371139e-08, 6.123233995736766e-17l), r);
    quadrant = n.toInt32();
    if (n < T.powerOfTwo(T.DIGITS / 2) && abs(r) >= n * T.powerOfTwo(4 - T.DIGITS)) return r;
    return a < infinity<T>() ? reduceExactly(a, quadrant) : nan<T>();
}

// sin(quadrant * pi/2 + r) for |r| <= pi/4.
internal T sinReduced<T : Real>(T r, int quadrant) {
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
    let sine = fma(r * z, polynomial(z, sin32, sin64), r);
    let cosine = fma(z, fma(z, polynomial(z, cos32, cos64), T(-0.5)), T(1));
    let result = (quadrant & 1) == 0 ? sine : cosine;
    return (quadrant & 2) == 0 ? result : -result;
}

// 2 ulp.
public T sin<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "sin($0)";
    case cpp: __intrinsic_asm "LIBM(sin)($0)";
    default:
        int quadrant;
        let r = reduceByHalfPi(abs(x), quadrant);
        return sinReduced(r, signbit(x) ? quadrant + 2 : quadrant);
    }
}

// 2 ulp.
public T cos<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "cos($0)";
    case cpp: __intrinsic_asm "LIBM(cos)($0)";
    default:
        int quadrant;
        let r = reduceByHalfPi(abs(x), quadrant);
        return sinReduced(r, quadrant + 1);
    }
}

// 4 ulp.
public T tan<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "tan($0)";
    case cpp: __intrinsic_asm "LIBM(tan)($0)";
    default:
        int quadrant;
        let r = reduceByHalfPi(abs(x), quadrant);
        let result = divide(sinReduced(r, quadrant), sinReduced(r, quadrant + 1));
        return signbit(x) ? -result : result;
    }
}

// 3 ulp.
public T atan2<T : Real>(T y, T x) {
    __target_switch {
    case cuda: __intrinsic_asm "atan2($0, $1)";
    case cpp: __intrinsic_asm "LIBM(atan2)($0, $1)";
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
        let tail = eighths * perWidth<T>(1.5695824e-07, 3.061616997868383e-17l);
        let head = perWidth<T>(0.785398, 0.7853981633974483l);
        return copysign(fma(eighths, head, t + fma(t * z, polynomial(z, c32, c64), tail)), y);
    }
}

// 2 ulp.
public T atan<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "atan($0)";
    case cpp: __intrinsic_asm "LIBM(atan)($0)";
    default: return atan2(x, T(1));
    }
}

// sqrt(1 - x^2)
internal T otherLeg<T : Real>(T x) {
    let square = exactProduct(x, x);
    return sqrt(T(1) - square.hi - square.lo);
}

// 3 ulp.
public T asin<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "asin($0)";
    case cpp: __intrinsic_asm "LIBM(asin)($0)";
    default: return atan2(x, otherLeg(x));
    }
}

// 3 ulp.
public T acos<T : Real>(T x) {
    __target_switch {
    case cuda: __intrinsic_asm "acos($0)";
    case cpp: __intrinsic_asm "LIBM(acos)($0)";
    default: return atan2(otherLeg(x), x);
    }
}

}
