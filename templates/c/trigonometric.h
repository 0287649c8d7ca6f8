/* sin and cos, within 4 ULP. With |x| = k pi/2 + r, each is plus or minus sin(r) or cos(r), so the two of one
   argument share nearly all their work. benchmarks/coefficients.py derives the tables. */

/* pi/2 in pieces, enough of them to give r in full while |x| <= REDUCIBLE. The C library takes larger x. */
#if FUSED
static const f64 REDUCIBLE_f64 = 0x1p30;
static const f32 REDUCIBLE_f32 = 0x1p17;
static const f64 HALF_PI_f64[] = {
    1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33};
static const f32 HALF_PI_f32[] = {
    1.5707964, -4.371139e-08, -1.7151245e-15};
#else /* the pieces are short, so that their products with k are exact */
static const f64 REDUCIBLE_f64 = 0x1p24;
static const f32 REDUCIBLE_f32 = 0x1p13;
static const f64 HALF_PI_f64[] = {
    1.570796325802803, 9.920935808982456e-10, -1.2177051780877821e-18, 2.9038559739793605e-28};
static const f32 HALF_PI_f32[] = {
    1.5703125, 0.0004837513, 7.5495336e-08, 2.563283e-12, 6.123234e-17};
#endif
/* sin(r) = r + r^3 SIN(r^2) and cos(r) = 1 + r^2 COS(r^2) for |r| <= pi/4 */
static const f64 SIN_f64[] = {
    -0.16666666666666624, 0.008333333333320038, -0.0001984126982785452, 2.7557312999349404e-06,
    -2.505064774808774e-08, 1.5890306065019487e-10};
static const f32 SIN_f32[] = {
    -0.16666654, 0.008332083, -0.0001950431};
static const f64 COS_f64[] = {
    -0.5, 0.04166666666666644, -0.0013888888888858452, 2.48015872821708e-05, -2.755731259889363e-07,
    2.0875514309038403e-09, -1.1349848349836586e-11};
static const f32 COS_f32[] = {
    -0.5, 0.04166662, -0.001388659, 2.4373967e-05};

#define DEFINE_TRIGONOMETRIC(T, library_sin, library_cos)                                                   \
    COLD v##T mend_wave_v##T(m##T huge, v##T y, v##T x, int quarters) {                                     \
        for (int l = 0; l < WIDTH_##T; l++)                                                                 \
            if (huge[l] && isfinite(x[l])) y[l] = quarters ? library_cos(x[l]) : library_sin(x[l]);         \
        return y;                                                                                           \
    }                                                                                                       \
    /* sin(a + quarters pi/2), for a >= 0 and 0 or 1 quarters. An infinite a gives NaN. */                  \
    INLINE v##T wave_v##T(v##T a, int quarters) {                                                           \
        v##T rounded = add_multiple_v##T(a, 2 / 3.141592653589793, splat_##T(ROUNDER_##T));                 \
        v##T k = rounded - ROUNDER_##T, r = a;                                                              \
        UNROLLED for (int i = 0; i < COUNT(HALF_PI_##T); i++) r = add_multiple_v##T(k, -HALF_PI_##T[i], r); \
        v##T z = r * r;                                                                                     \
        v##T sine = fma_v##T(r * z, POLYNOMIAL(T, SIN_##T, z), r);                                          \
        v##T cosine = fma_v##T(z, POLYNOMIAL(T, COS_##T, z), splat_##T(1));                                 \
        u##T quadrant = (u##T)rounded + quarters;                                                           \
        v##T y = where_v##T((m##T)-(quadrant & 1), cosine, sine);                                           \
        y = (v##T)((u##T)y ^ sign_bit_v##T((v##T)(quadrant << (8 * (int)sizeof(T) - 2))));                  \
        m##T huge = a > REDUCIBLE_##T;                                                                      \
        if (RARELY(any_v##T(huge))) y = mend_wave_v##T(huge, y, a, quarters);                               \
        return y;                                                                                           \
    }                                                                                                       \
    MATH v##T sin_v##T(v##T x) { return (v##T)((u##T)wave_v##T(abs_v##T(x), 0) ^ sign_bit_v##T(x)); }       \
    MATH v##T cos_v##T(v##T x) { return wave_v##T(abs_v##T(x), 1); }

DEFINE_TRIGONOMETRIC(f64, sin, cos)
DEFINE_TRIGONOMETRIC(f32, sinf, cosf)
