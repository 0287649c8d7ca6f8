/* erf and erfc, within 4 ULP and with no branches. benchmarks/coefficients.py derives the tables. */

/* Past these, erf rounds to 1 and erfc to 0. */
static const f64 ERF_END_f64 = 6, ERFC_END_f64 = 27.25;
static const f32 ERF_END_f32 = 4, ERFC_END_f32 = 10.25;
#define LOG_OF_ERF_SLOPE 0.12078223763524522 /* log(2 / sqrt(pi)) */

/* erf(a) = a + a ERF(a^2) up to 1, and 1 - exp(ERF_TAIL(a - 1)) from there */
static const f64 ERF_f64[] = {
    0.12837916709551256, -0.3761263890318355, 0.11283791670945251, -0.026866170643275882, 0.005223977607421082,
    -0.0008548325989597698, 0.00012055295317924087, -1.4924744620440007e-05, 1.6447517217589282e-06,
    -1.6209172844442714e-07, 1.3722964720890129e-08, -7.801170132607143e-10};
static const f32 ERF_f32[] = {
    0.12837917, -0.37612626, 0.112836, -0.026854444, 0.0051895347, -0.00080208364, 7.8891026e-05};
static const f64 ERF_TAIL_f64[] = {
    -1.849605509933249, -2.6389675142345665, -0.8431072563701691, -0.04156109781201364, 0.010033823020662844,
    -0.001977888328803522, 0.0002372671346541157, 2.642378309840099e-05, -2.742955843728929e-05,
    9.969870384288559e-06, -2.411912545956565e-06, 3.958400674574862e-07, -3.6346316602982904e-08,
    -1.6837857752119075e-10, 4.3253588341142616e-10, -3.356184882683378e-11};
static const f32 ERF_TAIL_f32[] = {
    -1.8496056, -2.638966, -0.84312755, -0.04145866, 0.00981071, -0.0017605351, 0.00016668568};
/* erfc(a) = exp(-a^2) / sqrt(pi) / (a + ERFC_ABOVE(a) / ERFC_BELOW(a)) from 1/2 */
static const f64 ERFC_ABOVE_f64[] = {
    0.5641895836056775, 0.9500332463813264, 0.8134978851289846, 0.4477777503369375, 0.17105676891783095,
    0.046226582574894245, 0.008647662102043647, 0.0010336810909371047, 6.198029320809784e-05};
static const f64 ERFC_BELOW_f64[] = {
    1.0, 2.3279647712955933, 2.668031078991376, 1.9437932545896701, 0.9849095031225775, 0.35922280922265576,
    0.09452053215310773, 0.01741928465000458, 0.002067362184329493, 0.00012396058639693817};
static const f32 ERFC_ABOVE_f32[] = {
    0.56416416, 0.44061637, 0.17147367, 0.030917415};
static const f32 ERFC_BELOW_f32[] = {
    1.0, 1.4246897, 0.9495242, 0.34244138, 0.06185158};

#define DEFINE_ERROR_FUNCTIONS(T)                                                                           \
    INLINE v##T small_erf_v##T(v##T x) { return fma_v##T(x, POLYNOMIAL(T, ERF_##T, x * x), x); }            \
    MATH v##T erf_v##T(v##T x) {                                                                            \
        v##T a = at_most_v##T(abs_v##T(x), ERF_END_##T), w = POLYNOMIAL(T, ERF_TAIL_##T, a - 1);            \
        v##T octave = octave_v##T(w, BIAS_##T), scale = (v##T)as_exponent_v##T(octave);                     \
        v##T r = add_multiple_v##T(octave - (ROUNDER_##T + BIAS_##T), -LOG_OF_2, w);                        \
        v##T tail = fma_v##T(-scale, small_expm1_v##T(r), 1 - scale);                                       \
        return (v##T)((u##T)where_v##T(a < 1, small_erf_v##T(a), tail) | sign_bit_v##T(x));                 \
    }                                                                                                       \
    MATH v##T erfc_v##T(v##T x) {                                                                           \
        v##T a = at_most_v##T(abs_v##T(x), ERFC_END_##T);                                                   \
        /* 2^k (1 + e) = exp(-a^2) 2 / sqrt(pi), from the unrounded square */                               \
        v##T w = -(a * a), w_low = (T)LOG_OF_ERF_SLOPE - product_error_v##T(a, a);                          \
        v##T octave = octave_v##T(w + (T)LOG_OF_ERF_SLOPE, BIAS_##T + 64);                                  \
        v##T k = octave - (ROUNDER_##T + BIAS_##T + 64);                                                    \
        v##T r = add_multiple_v##T(k, -LN2_##T[0], w) + add_multiple_v##T(k, -LN2_##T[1], w_low);           \
        v##T e = small_expm1_v##T(r), below = POLYNOMIAL(T, ERFC_BELOW_##T, a);                             \
        v##T ratio = fma_v##T(below, e, below) / fma_v##T(below, a, POLYNOMIAL(T, ERFC_ABOVE_##T, a));      \
        /* 2^k / 2 goes on in two steps, since it may be subnormal. Past the end nothing need underflow. */ \
        v##T scale = keep_v##T(a < ERFC_END_##T, (v##T)as_exponent_v##T(octave));                           \
        v##T tail = ratio * scale * (T)0x1p-65;                                                             \
        return where_v##T(a < (T)0.5, 1 - small_erf_v##T(x), where_v##T(x < 0, 2 - tail, tail));            \
    }

DEFINE_ERROR_FUNCTIONS(f64)
DEFINE_ERROR_FUNCTIONS(f32)
