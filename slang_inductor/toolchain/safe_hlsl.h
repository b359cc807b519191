// What `safe_hlsl.py` has users' code call.

// By 0 and by -1, the quotient is the product. Slang's operands have no side effects.
#define IS_ZERO(b) (b == 0)
#define IS_ZERO_OR_MINUS_ONE(b) or(b == 0, b == -1)
#define QUOTIENT(a, b, IS_SPECIAL) (a / (b + IS_SPECIAL(b) * (1 - b)) * (1 + IS_SPECIAL(b) * (b - 1)))
#define REMAINDER(a, b, IS_SPECIAL) (a - QUOTIENT(a, b, IS_SPECIAL) * b)

template <typename T> uint inside(T index, uint count) { return uint64_t(index) < count ? uint(index) : 0; }

template <typename T> T as_uint8_t(T x) { return x & 0xff; }
template <typename T> T as_uint16_t(T x) { return x & 0xffff; }
template <typename T> T as_int8_t(T x) { return x << 24 >> 24; }
template <typename T> T as_int16_t(T x) { return x << 16 >> 16; }

// Direct3D's own conversion truncates. This is `Float16.encode` of elements.slang.
uint bits_of_half(float x) {
    uint magnitude = asuint(x) & 0x7fffffff, rebiased = magnitude - (112u << 23);
    uint subnormal = asuint(asfloat(magnitude) + 0.5f) - asuint(0.5f);
    uint normal = (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13;
    uint finite = magnitude < 0x38800000 ? subnormal : normal;
    uint special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    return (magnitude < 0x47800000 ? finite : special) | (asuint(x) >> 16 & 0x8000);
}

template <typename T, int N> vector<uint, N> bits_of_half(vector<T, N> x) {
    vector<uint, N> bits;
    [unroll] for (int i = 0; i < N; i++) bits[i] = bits_of_half(x[i]);
    return bits;
}
#define signed_bits_of_half(x) asint(bits_of_half(x))

float rounded_to_half(float x) { return f16tof32(bits_of_half(x)); }

template <typename T> T as_half(T x) {
    float parts[sizeof(T) / 4] = (float[sizeof(T) / 4])x;
    [unroll] for (uint i = 0; i < sizeof(T) / 4; i++) parts[i] = rounded_to_half(parts[i]);
    return (T)parts;
}

// Direct3D only adds, multiplies, divides and compares doubles.
#define EACH_DOUBLE(name, one) \
    template <typename T> T name(T x) { \
        double parts[sizeof(T) / 8] = (double[sizeof(T) / 8])x; \
        [unroll] for (uint i = 0; i < sizeof(T) / 8; i++) parts[i] = one(parts[i]); \
        return (T)parts; \
    }

double nearest_whole(double x) {
    double whole = abs(x) + 4503599627370496.0L - 4503599627370496.0L;
    return abs(x) >= 4503599627370496.0L || x == 0 ? x : x < 0 ? -whole : whole;
}
double whole_below(double x) { return nearest_whole(x) > x ? nearest_whole(x) - 1 : nearest_whole(x); }
double whole_above(double x) { return -whole_below(-x); }
double whole_part(double x) { return x < 0 ? whole_above(x) : whole_below(x); }

double square_root(double x) {
    if (x < 0) return asdouble(0u, 0x7ff80000u);
    if (!(x > 0 && x <= 1.7976931348623157e308L)) return x;
    bool is_tiny = x < 1e-200L;
    double a = is_tiny ? x * asdouble(0u, 1223u << 20) : x;
    uint low, high;
    asuint(a, low, high);
    // Halving the bits halves the exponent, and comes within 7%.
    double root = asdouble(0u, (high >> 1) + (1023u << 19));
    [unroll] for (int i = 0; i < 4; i++) root = 0.5L * (root + a / root);
    root += fma(-root, root, a) / (2 * root);
    return is_tiny ? root * asdouble(0u, 923u << 20) : root;
}

EACH_DOUBLE(double_round, nearest_whole)
EACH_DOUBLE(double_floor, whole_below)
EACH_DOUBLE(double_ceil, whole_above)
EACH_DOUBLE(double_trunc, whole_part)
EACH_DOUBLE(double_sqrt, square_root)

template <typename T> T double_rsqrt(T x) { return 1 / double_sqrt(x); }
template <typename T> T double_frac(T x) { return x - double_floor(x); }
template <typename T> T double_lerp(T a, T b, T t) { return a + t * (b - a); }
#define double_isnan(x) ((x) != (x))
#define double_isinf(x) (abs(x) > 1.7976931348623157e308L)
#define double_isfinite(x) (abs(x) <= 1.7976931348623157e308L)
#define double_sign(x) (((x) > 0) - ((x) < 0))

template <typename T> double double_dot(T a, T b) {
    double products[sizeof(T) / 8] = (double[sizeof(T) / 8])(a * b);
    double sum = products[0];
    [unroll] for (uint i = 1; i < sizeof(T) / 8; i++) sum += products[i];
    return sum;
}
template <typename T> double double_length(T x) { return square_root(double_dot(x, x)); }
template <typename T> double double_distance(T a, T b) { return double_length(a - b); }
double3 double_cross(double3 a, double3 b) { return a.yzx * b.zxy - a.zxy * b.yzx; }
template <typename T> T double_normalize(T x) { return x / double_length(x); }

