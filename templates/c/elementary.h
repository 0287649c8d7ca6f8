/* exp, log and their relatives, within 4 ULP. A lane's result never depends on the other lanes: the branches
   for rare values leave ordinary lanes' bits alone. benchmarks/coefficients.py derives the tables. */

#ifndef MATH
#define MATH INLINE
#endif
#define COLD static __attribute__((noinline, cold, unused))
#define RARELY(condition) __builtin_expect((condition) != 0, 0)
#define USUALLY(condition) __builtin_expect((condition) != 0, 1)
#define COUNT(table) (int)(sizeof(table) / sizeof *(table))
#define POLYNOMIAL(T, table, x) polynomial_v##T(table, COUNT(table), x)

enum { FRACTION_BITS_f64 = 52, FRACTION_BITS_f32 = 23, BIAS_f64 = 1023, BIAS_f32 = 127 };
/* Adding ROUNDER to a small number rounds it to an integer, which the sum's low bits then hold. */
static const f64 ROUNDER_f64 = 0x1.8p52, LEAST_NORMAL_f64 = 0x1p-1022;
static const f32 ROUNDER_f32 = 0x1.8p23, LEAST_NORMAL_f32 = 0x1p-126;
/* exp(x) is a normal number while |x| < EXP_NORMAL. It is inf above EXP_INFINITE, and 0 below -EXP_ZERO. */
static const f64 EXP_NORMAL_f64 = 708, EXP_INFINITE_f64 = 710, EXP_ZERO_f64 = 746;
static const f32 EXP_NORMAL_f32 = 87, EXP_INFINITE_f32 = 89, EXP_ZERO_f32 = 104;
#define LOG_OF_2 0.6931471805599453
#define ROOT_OF_HALF 0.7071067811865476

/* log(2) in two pieces; the first is short, so that its product with an exponent is exact */
static const f64 LN2_f64[] = {
    0.6931471805601177, -1.7239444525614835e-13};
static const f32 LN2_f32[] = {
    0.69314575, 1.4286068e-06};
/* expm1(r) = r + r^2 EXP(r) for |r| <= log(2) / 2 */
static const f64 EXP_f64[] = {
    0.5000000000000006, 0.16666666666666588, 0.041666666666576056, 0.008333333333389748, 0.0013888888931808223,
    0.00019841269718823284, 2.4801504965858697e-05, 2.7557407418139834e-06, 2.7626165845218054e-07,
    2.5053921995001773e-08};
static const f32 EXP_f32[] = {
    0.49999997, 0.16666543, 0.0416672, 0.008366581, 0.0013882496};
/* 2 atanh(s) = 2 s + s^3 LOG(s^2) for |s| <= 0.172 */
static const f64 LOG_f64[] = {
    0.6666666666666735, 0.39999999999411046, 0.28571428743271776, 0.22222198475173563, 0.18183569777529274,
    0.15313902368984358, 0.14797515802510924};
static const f32 LOG_f32[] = {
    0.66666776, 0.39977494, 0.29873094};
/* 2 atanh(s) = 2 s + 2/3 s^3 + s^5 POW(s^2), to 73 bits */
static const f64 POW_f64[] = {
    0.3999999999999998, 0.28571428571445223, 0.2222222221750997, 0.18181818873558903, 0.15384556649915143,
    0.13336325920323144, 0.11674645951002526, 0.11990450579875295};

/* at_most is the lesser of x and a limit; NaN stays NaN. */
#if HAS_X86(__builtin_ia32_minpd256)
INLINE vf64 at_most_vf64(vf64 x, f64 limit) { return __builtin_ia32_minpd256(splat_f64(limit), x); }
INLINE vf32 at_most_vf32(vf32 x, f32 limit) { return __builtin_ia32_minps256(splat_f32(limit), x); }
#else
INLINE vf64 at_most_vf64(vf64 x, f64 limit) { return where_vf64(x > limit, splat_f64(limit), x); }
INLINE vf32 at_most_vf32(vf32 x, f32 limit) { return where_vf32(x > limit, splat_f32(limit), x); }
#endif

#if HAS_X86(__builtin_ia32_movmskpd256)
INLINE int every_lane_vf64(mf64 mask) { return __builtin_ia32_movmskpd256((vf64)mask) == 0xf; }
INLINE int every_lane_vf32(mf32 mask) { return __builtin_ia32_movmskps256((vf32)mask) == 0xff; }
#else
INLINE int every_lane_vf64(mf64 mask) { return !any_vf64(~mask); }
INLINE int every_lane_vf32(mf32 mask) { return !any_vf32(~mask); }
#endif

#define DEFINE_MATH_TOOLS(T)                                                                              \
    INLINE u##T bits_of_##T(T x) { return (u##T)splat_##T(x); }                                           \
    INLINE u##T sign_bit_v##T(v##T x) { return (u##T)x & bits_of_##T(-0.0); }                             \
    /* x * factor + y */                                                                                  \
    INLINE v##T add_multiple_v##T(v##T x, T factor, v##T y) { return fma_v##T(x, splat_##T(factor), y); } \
    /* What rounding took from a * b. The halves of two numbers have exact products. */                   \
    INLINE v##T upper_half_v##T(v##T x) { return (v##T)((u##T)x & -(1 << (FRACTION_BITS_##T / 2 + 1))); } \
    INLINE v##T product_error_v##T(v##T a, v##T b) {                                                      \
        if (FUSED) return fma_v##T(a, b, -(a * b));                                                       \
        v##T a1 = upper_half_v##T(a), a2 = a - a1, b1 = upper_half_v##T(b), b2 = b - b1;                  \
        return a1 * b1 - a * b + a1 * b2 + a2 * b1 + a2 * b2;                                             \
    }                                                                                                     \
    /* c[0] + c[1] x + ..., for n >= 3. Even and odd powers make two chains, each half as long. */        \
    INLINE v##T polynomial_v##T(const T *c, int n, v##T x) {                                              \
        v##T square = x * x, last = splat_##T(c[n - 1]), other = splat_##T(c[n - 2]);                     \
        UNROLLED for (int i = n - 3; i >= 0; i -= 2) last = fma_v##T(last, square, splat_##T(c[i]));      \
        UNROLLED for (int i = n - 4; i >= 0; i -= 2) other = fma_v##T(other, square, splat_##T(c[i]));    \
        return n % 2 ? fma_v##T(other, x, last) : fma_v##T(last, x, other);                               \
    }

DEFINE_MATH_TOOLS(f64)
DEFINE_MATH_TOOLS(f32)

/* With x = k log(2) + r for the nearest integer k, exp(x) = 2^k (1 + expm1(r)). */
#define DEFINE_EXPONENTIALS(T)                                                                            \
    /* ROUNDER + bias + k. Shifted into the exponent's place it is 2^k if the bias is BIAS. */            \
    INLINE v##T octave_v##T(v##T x, int bias) {                                                           \
        return add_multiple_v##T(x, 1 / LOG_OF_2, splat_##T(ROUNDER_##T + bias));                         \
    }                                                                                                     \
    INLINE u##T as_exponent_v##T(v##T octave) { return (u##T)octave << (int)FRACTION_BITS_##T; }          \
    INLINE v##T less_octaves_v##T(v##T x, v##T k) {                                                       \
        return add_multiple_v##T(k, -LN2_##T[1], add_multiple_v##T(k, -LN2_##T[0], x));                   \
    }                                                                                                     \
    INLINE v##T small_expm1_v##T(v##T r) { return fma_v##T(r * r, POLYNOMIAL(T, EXP_##T, r), r); }        \
    /* p 2^k, where that is a normal number */                                                            \
    INLINE v##T times_octave_v##T(v##T p, v##T octave) {                                                  \
        return (v##T)((u##T)p + as_exponent_v##T(octave));                                                \
    }                                                                                                     \
    MATH v##T exp_v##T(v##T x) {                                                                          \
        v##T octave = octave_v##T(x, 0), r = less_octaves_v##T(x, octave - ROUNDER_##T);                  \
        v##T y = times_octave_v##T(1 + small_expm1_v##T(r), octave);                                      \
        if (RARELY(!every_lane_v##T(abs_v##T(x) < EXP_NORMAL_##T))) {                                     \
            /* The exponent may have wrapped: move it back in range, and let a product round. */          \
            m##T negative = x < 0;                                                                        \
            v##T factor = where_v##T(negative, splat_##T(0x1p-64), splat_##T(0x1p64));                    \
            v##T moved = (v##T)((u##T)y - (u##T)factor + bits_of_##T(1));                                 \
            v##T limit = keep_v##T(~negative, x + (T)INFINITY);                                           \
            y = where_v##T(abs_v##T(x) < EXP_ZERO_##T, moved, limit) * factor;                            \
        }                                                                                                 \
        return y;                                                                                         \
    }                                                                                                     \
    MATH v##T expm1_v##T(v##T x) {                                                                        \
        v##T held = where_v##T(x < -40, splat_##T(-40), at_most_v##T(x, EXP_INFINITE_##T));               \
        v##T octave = octave_v##T(held, BIAS_##T);                                                        \
        v##T r = less_octaves_v##T(held, octave - (ROUNDER_##T + BIAS_##T));                              \
        /* 2^k can overflow before the result does, so large results are halved and then doubled. */      \
        m##T large = x > 50;                                                                              \
        v##T scale = (v##T)as_exponent_v##T((v##T)((u##T)octave + (u##T)large));                          \
        v##T y = fma_v##T(scale, small_expm1_v##T(r), scale - 1);                                         \
        return (v##T)((u##T)(y + keep_v##T(large, y)) | sign_bit_v##T(x));                                \
    }                                                                                                     \
    /* e / (e + 2), with e = expm1(2 |x|). It flattens as k grows, so one piece of log(2) will do. */     \
    MATH v##T tanh_v##T(v##T x) {                                                                         \
        v##T a = at_most_v##T(abs_v##T(x), 20);                                                           \
        v##T octave = add_multiple_v##T(a, 2 / LOG_OF_2, splat_##T(ROUNDER_##T + BIAS_##T));              \
        v##T r = add_multiple_v##T(octave - (ROUNDER_##T + BIAS_##T), -LOG_OF_2, a + a);                  \
        v##T scale = (v##T)as_exponent_v##T(octave);                                                      \
        v##T e = fma_v##T(scale, small_expm1_v##T(r), scale - 1);                                         \
        return (v##T)((u##T)(e / (e + 2)) | sign_bit_v##T(x));                                            \
    }

DEFINE_EXPONENTIALS(f64)
DEFINE_EXPONENTIALS(f32)

/* With x = 2^-n (1 + f) and 1 + f between sqrt(1/2) and sqrt(2), log(x) = 2 atanh(f / (2 + f)) - n log(2).
   Counting n downwards keeps the sign of log1p(-0). */
#define DEFINE_LOGARITHMS(T)                                                                              \
    typedef struct { v##T n, f; } log_parts_##T;                                                          \
    /* The bits of x, with the exponent stepping up at sqrt(2) rather than at 2 */                        \
    INLINE u##T centred_v##T(v##T x) { return (u##T)x + (bits_of_##T(1) - bits_of_##T(ROOT_OF_HALF)); }   \
    INLINE log_parts_##T split_normal_v##T(v##T x) {                                                      \
        u##T bits = centred_v##T(x);                                                                      \
        v##T exponent = (v##T)(bits >> (int)FRACTION_BITS_##T | bits_of_##T(ROUNDER_##T));                \
        v##T m = (v##T)((bits & ~bits_of_##T(-INFINITY)) + bits_of_##T(ROOT_OF_HALF));                    \
        return (log_parts_##T){(ROUNDER_##T + BIAS_##T) - exponent, m - 1};                               \
    }                                                                                                     \
    /* For any x: where the logarithm is not finite, n carries it. */                                     \
    INLINE log_parts_##T split_any_v##T(v##T x) {                                                         \
        m##T tiny = x < LEAST_NORMAL_##T;                                                                 \
        log_parts_##T parts = split_normal_v##T(x * where_v##T(tiny, splat_##T(0x1p64), splat_##T(1)));   \
        v##T n = where_v##T(x < (T)INFINITY, parts.n + keep_v##T(tiny, splat_##T(64)), -x);               \
        n = where_v##T(x == 0, splat_##T(INFINITY), n);                                                   \
        return (log_parts_##T){where_v##T(x < 0, splat_##T(NAN), n), parts.f};                            \
    }                                                                                                     \
    /* 2 s = f - s f, so the rounding of s reaches only a small term. */                                  \
    INLINE v##T join_log_v##T(log_parts_##T parts) {                                                      \
        v##T f = parts.f, s = f / (f + 2), z = s * s;                                                     \
        v##T rest = fma_v##T(-z, POLYNOMIAL(T, LOG_##T, z), f);                                           \
        return fma_v##T(-s, rest, add_multiple_v##T(parts.n, -LOG_OF_2, f));                              \
    }                                                                                                     \
    MATH v##T log_v##T(v##T x) {                                                                          \
        log_parts_##T parts = split_normal_v##T(x);                                                       \
        /* Centring turns inf into NaN, and NaN into NaN or less than this, so one test finds all. */     \
        m##T ordinary = (v##T)centred_v##T(x) >= 2 * LEAST_NORMAL_##T;                                    \
        if (RARELY(!every_lane_v##T(ordinary))) parts = split_any_v##T(x);                                \
        return join_log_v##T(parts);                                                                      \
    }                                                                                                     \
    /* n comes from the rounded 1 + x, but f = 2^n x - (1 - 2^n) from x itself. */                        \
    MATH v##T log1p_v##T(v##T x) {                                                                        \
        v##T sum = 1 + x;                                                                                 \
        v##T scale = (v##T)(2 * bits_of_##T(1) - (centred_v##T(sum) & bits_of_##T(INFINITY)));            \
        log_parts_##T parts = {split_normal_v##T(sum).n, fma_v##T(x, scale, -(1 - scale))};               \
        m##T ordinary = (x > -1) & (x < (T)0x1p100);                                                      \
        if (RARELY(!every_lane_v##T(ordinary))) {                                                         \
            log_parts_##T general = split_any_v##T(sum);                                                  \
            parts = (log_parts_##T){general.n, where_v##T(ordinary, parts.f, general.f)};                 \
        }                                                                                                 \
        return join_log_v##T(parts);                                                                      \
    }

DEFINE_LOGARITHMS(f64)
DEFINE_LOGARITHMS(f32)

/* pow is exp(y log(x)) in more than the working precision, since exp magnifies the error of its argument. */
#define DEFINE_LIBRARY_POW(T, library_pow)                                                                \
    COLD v##T mend_pow_v##T(m##T ordinary, v##T result, v##T x, v##T y) {                                 \
        for (int l = 0; l < WIDTH_##T; l++)                                                               \
            if (!ordinary[l]) result[l] = library_pow(x[l], y[l]);                                        \
        return result;                                                                                    \
    }

DEFINE_LIBRARY_POW(f64, pow)
DEFINE_LIBRARY_POW(f32, powf)

typedef struct { vf64 high, low; } extended_vf64; /* the number high + low */

/* For |x| <= |sum.high|, or sum.high == 0 */
INLINE extended_vf64 add_extended_vf64(extended_vf64 sum, vf64 x) {
    vf64 high = sum.high + x;
    return (extended_vf64){high, sum.low + (x - (high - sum.high))};
}

/* For a positive normal x */
INLINE extended_vf64 extended_log_vf64(vf64 x) {
    const f64 two_thirds = 2.0 / 3, two_thirds_low = 0x1p-53 / 3;
    log_parts_f64 parts = split_normal_vf64(x);
    vf64 f = parts.f, divisor = f + 2, inverse = 1 / divisor, s = f * inverse;
    vf64 s_low = (f - s * divisor - product_error_vf64(s, divisor) - s * (f - (divisor - 2))) * inverse;
    vf64 z = s * s, cube = z * s, cube_low = fma_vf64(product_error_vf64(s, s), s, product_error_vf64(z, s));

    vf64 low = product_error_vf64(cube, splat_f64(two_thirds));
    low = add_multiple_vf64(cube, two_thirds_low, add_multiple_vf64(cube_low, two_thirds, low));
    low = fma_vf64(s_low + s_low, 1 + fma_vf64(z, z, z), low); /* the slope of atanh is 1 + z + z^2 + ... */
    extended_vf64 sum = {parts.n * -LN2_f64[0], add_multiple_vf64(parts.n, -LN2_f64[1], low)};
    sum = add_extended_vf64(add_extended_vf64(sum, s + s), cube * two_thirds);
    return add_extended_vf64(sum, cube * z * POLYNOMIAL(f64, POW_f64, z));
}

MATH vf64 pow_vf64(vf64 x, vf64 y) {
    extended_vf64 logarithm = extended_log_vf64(x);
    vf64 w = y * logarithm.high, w_low = fma_vf64(y, logarithm.low, product_error_vf64(y, logarithm.high));
    vf64 octave = octave_vf64(w, 0), k = octave - ROUNDER_f64;
    vf64 r = add_multiple_vf64(k, -LN2_f64[0], w), r_low = add_multiple_vf64(k, -LN2_f64[1], w_low);
    vf64 curve = r * r * POLYNOMIAL(f64, EXP_f64, r);
    /* Small terms first and one rounding that counts, so that a power which is a float comes out exactly. */
    extended_vf64 p = add_extended_vf64((extended_vf64){splat_f64(1), fma_vf64(r_low, 1 + r + curve, curve)}, r);
    vf64 result = times_octave_vf64(p.high + p.low, octave);
    mf64 ordinary = (x >= LEAST_NORMAL_f64) & (x < (f64)INFINITY) & (abs_vf64(w) < EXP_NORMAL_f64);
    if (RARELY(!every_lane_vf64(ordinary))) result = mend_pow_vf64(ordinary, result, x, y);
    return result;
}

typedef f64 widened __attribute__((vector_size(2 * VECTOR_BYTES)));
typedef union { widened whole; vf64 half[2]; } Halves;
#define HALVES(x) {__builtin_convertvector(x, widened)}

MATH vf32 pow_vf32(vf32 x, vf32 y) {
    Halves base = HALVES(x), power = HALVES(y);
    UNROLLED for (int i = 0; i < 2; i++)
        power.half[i] = exp_vf64(power.half[i] * join_log_vf64(split_normal_vf64(base.half[i])));
    vf32 result = __builtin_convertvector(power.whole, vf32);
    mf32 ordinary = (x > 0) & (x < (f32)INFINITY) & (abs_vf32(y) < (f32)INFINITY);
    if (RARELY(!every_lane_vf32(ordinary))) result = mend_pow_vf32(ordinary, result, x, y);
    return result;
}
