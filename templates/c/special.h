/* More functions on vectors. Those of f32 work in f64. benchmarks/coefficients.py derives the tables. */

#define HALF_TURN 3.141592653589793
#define RATIO(name, x) (POLYNOMIAL(f64, name##_ABOVE_f64, x) / POLYNOMIAL(f64, name##_BELOW_f64, x))
#define CHOOSE(test, a, b) where_vf64(test, (vf64){0} + (a), (vf64){0} + (b))
/* Where `ordinary` is not set, a lane of `y` becomes `value`. */
#define MEND(y, ordinary, value) \
    if (RARELY(!every_lane_vf64(ordinary))) for (int l = 0; l < WIDTH_f64; l++) if (!(ordinary)[l]) y[l] = (value)

/* Elementary functions, within 4 ULP */

/* atan(t) = t + t^3 ATAN(t^2) for |t| <= tan(pi / 8) */
static const f64 ATAN_f64[] = {
    -0.333333333333332, 0.19999999999953022, -0.1428571428013619, 0.1111111078028233, -0.09090897661903091,
    0.07692058433040115, -0.06663082932054126, 0.05847729495347694, -0.050385575862274996, 0.03804491325326393,
    -0.01788499007398524};

MATH vf64 hypot_vf64(vf64 a, vf64 b) {
    vf64 sum = fma_vf64(a, a, b * b), y = sqrt_vf64(sum);
    mf64 ordinary = (sum < (f64)INFINITY) & ((sum > 0x1p-960) | ((a == 0) & (b == 0)));
    MEND(y, ordinary, hypot(a[l], b[l]));
    return y;
}

MATH vf64 arctan2_vf64(vf64 b, vf64 a) {
    vf64 rise = abs_vf64(b), run = abs_vf64(a);
    mf64 steep = rise > run;
    vf64 low = where_vf64(steep, run, rise), high = where_vf64(steep, rise, run);
    mf64 turned = low > 0.41421356237309503 * high;
    vf64 t = where_vf64(turned, low - high, low) / where_vf64(turned, low + high, high), z = t * t;
    vf64 y = fma_vf64(t * z, POLYNOMIAL(f64, ATAN_f64, z), t) + keep_vf64(turned, splat_f64(HALF_TURN / 4));
    y = where_vf64(steep, HALF_TURN / 2 - y, y);
    y = copysign_vf64(where_vf64(a < 0, HALF_TURN - y, y), b);
    mf64 ordinary = (high > 0x1p-960) & (rise + run < (f64)INFINITY);
    MEND(y, ordinary, atan2(b[l], a[l]));
    return y;
}
MATH vf64 arctan_vf64(vf64 x) { return arctan2_vf64(x, splat_f64(1)); }
MATH vf64 arcsin_vf64(vf64 x) { return arctan2_vf64(x, sqrt_vf64((1 - x) * (1 + x))); }
MATH vf64 arccos_vf64(vf64 x) { return arctan2_vf64(sqrt_vf64((1 - x) * (1 + x)), x); }
MATH vf64 tan_vf64(vf64 x) { return sin_vf64(x) / cos_vf64(x); }

MATH vf64 sinh_vf64(vf64 x) {
    vf64 e = expm1_vf64(abs_vf64(x)), y = copysign_vf64(0.5 * (e + e / (e + 1)), x);
    MEND(y, abs_vf64(x) < EXP_NORMAL_f64, sinh(x[l]));
    return y;
}

MATH vf64 cosh_vf64(vf64 x) {
    vf64 e = exp_vf64(abs_vf64(x)), y = 0.5 * (e + 1 / e);
    MEND(y, abs_vf64(x) < EXP_NORMAL_f64, cosh(x[l]));
    return y;
}

/* The factor has two pieces, and the product is rounded once, so that whole results are exact. */
INLINE vf64 scaled_log_vf64(vf64 x, f64 high, f64 low, f64 (*library)(f64)) {
    extended_vf64 n = extended_log_vf64(x);
    vf64 y = n.high * high + (product_error_vf64(n.high, splat_f64(high)) + n.low * high + n.high * low);
    MEND(y, (x >= LEAST_NORMAL_f64) & (x < (f64)INFINITY), library(x[l]));
    return y;
}
MATH vf64 log2_vf64(vf64 x) { return scaled_log_vf64(x, 1.4426950408889634, 2.0355273740931033e-17, log2); }
MATH vf64 log10_vf64(vf64 x) { return scaled_log_vf64(x, 0.4342944819032518, 1.098319650216765e-17, log10); }

/* Special functions, within 16 ULP. Those of the gamma family are as accurate in absolute terms where x < 0. */

/* With u = x - 1 up to 9, log(gamma(x)) = u (u - 1) GAMMALN(u) and psi(x) = (x - PSI_ROOT) PSI(u) */
static const f64 GAMMALN_ABOVE_f64[] = {
    0.5772156649015329, 1.832345752485638, 2.3098920965323706, 1.4835226253311873, 0.5197506625533659,
    0.09930817080084062, 0.009862505803668025, 0.00045891643478011786, 8.15366260153448e-06, 3.377110152915157e-08};
static const f64 GAMMALN_BELOW_f64[] = {
    1.0, 3.599342927331382, 5.261814247360893, 4.036056588764874, 1.7566150341429907, 0.44000362095115786,
    0.06183501152353984, 0.004573835498871461, 0.0001581470928641619, 2.032590563351075e-06, 5.486818777589977e-09};
static const f64 PSI_ROOT_f64[] = {
    1.4616321449683622, 9.549995429965697e-17};
static const f64 PSI_ABOVE_f64[] = {
    1.2503801375034054, 2.1251038975056114, 1.3592341745859808, 0.4221655937730918, 0.06803372592610467,
    0.005607465201890977, 0.00021713093684719764, 3.248280035600657e-06, 1.1444297946613549e-08};
static const f64 PSI_BELOW_f64[] = {
    1.0, 2.383113077961286, 2.1142345022141606, 0.9201293929285963, 0.21436331744001486, 0.027082747798749952,
    0.0017817614191678799, 5.499846199745102e-05, 6.38651924341404e-07, 1.5823731875300072e-09};
/* Their asymptotic series, from x = 10 */
static const f64 GAMMALN_TAIL_f64[] = {1. / 12, -1. / 360, 1. / 1260, -1. / 1680, 1. / 1188, -691. / 360360, 1. / 156};
static const f64 PSI_TAIL_f64[] = {1. / 12, -1. / 120, 1. / 252, -1. / 240, 1. / 132, -691. / 32760, 1. / 12};
/* trigamma(x) = t TRIGAMMA(t) for t = 1 / x up to 1 */
static const f64 TRIGAMMA_ABOVE_f64[] = {
    1.0, 8.78178566771627, 37.67335068981977, 97.3754152414764, 162.53504939443715, 177.77157806157769,
    125.22603339557804, 53.67862364107077, 11.59356667313308};
static const f64 TRIGAMMA_BELOW_f64[] = {
    1.0, 8.281785667716298, 33.36579118928912, 79.31222203601416, 117.35130649188271, 106.15328116710714,
    53.6792167146787, 11.593459768070492, 9.278029831053863e-06};
/* erfcx(a) = ERFCX(a) up to 30 */
static const f64 ERFCX_ABOVE_f64[] = {
    0.9999999999999999, 2.19833504002888, 2.389881166576769, 1.6505916201831574, 0.790433021427106,
    0.2710890092241418, 0.06658432679520702, 0.011334167293811604, 0.0012227662318294856, 6.465157930096255e-05};
static const f64 ERFCX_BELOW_f64[] = {
    1.0, 3.3267142071243723, 5.143676172777438, 4.880147226755503, 3.155943315944376, 1.458931170074412,
    0.4904801094717762, 0.11910129469288488, 0.0201465844395853, 0.0021672967163268737, 0.00011459194069935278};
/* In(a) = (a / 2)^n In(a^2 / 4) up to 16, and exp(a) In_TAIL(1 / a) / sqrt(a) from there */
static const f64 I0_f64[] = {
    1.0, 1.0, 0.24999999999999992, 0.02777777777777794, 0.0017361111111109538, 6.944444444453245e-05,
    1.9290123456477586e-06, 3.9367598898917537e-08, 6.151187314013723e-10, 7.594058586902345e-12,
    7.594056949342642e-14, 6.276091842901947e-16, 4.358332336533162e-18, 2.5791735815647973e-20,
    1.3149680106276532e-22, 5.868889740427207e-25, 2.2424392272181805e-27, 8.542421553818983e-30,
    1.7162661282269963e-32, 1.2612657912438649e-34, -1.446149524642439e-37, 1.3210151295155674e-39};
static const f64 I0_TAIL_f64[] = {
    0.3989422804014327, 0.04986778505015715, 0.028050629109582646, 0.029219398949702487, 0.04474332203083573,
    0.09048875033581315, 0.23589041130096075, 0.3639085546044919, 11.90826055728159, -174.63347675681453,
    2347.4426873030015, -16678.73520671958, 57942.653439319554};
static const f64 I1_f64[] = {
    1.0, 0.5, 0.08333333333333333, 0.006944444444444463, 0.0003472222222222061, 1.1574074074082161e-05,
    2.7557319223724796e-07, 4.920949862003319e-09, 6.83465257619097e-11, 7.594058534430806e-13,
    6.903688545850419e-15, 5.230074083255587e-17, 3.352574664507657e-19, 1.8422262310375493e-21,
    8.767583588716493e-24, 3.665626584621936e-26, 1.3230713722365036e-28, 4.69673273299268e-31,
    9.469809690028442e-34, 6.040543468567003e-36, -5.898527900455298e-39, 5.835505747285631e-41};
static const f64 I1_TAIL_f64[] = {
    0.39894228040143265, -0.14960335515051362, -0.04675104850479906, -0.04090716061263671, -0.057526889704222275,
    -0.11061490387170504, -0.27792050826311027, -0.44850409515067263, -12.845701245956471, 185.2478139679837,
    -2497.116192582165, 17712.472691202292, -61587.9060446041};

f64 lgamma_r(f64, int *);

INLINE vf64 positive_lgamma_vf64(vf64 x) {
    vf64 u = where_vf64(x < 1, x, x - 1), logarithm = log_vf64(x), t = 1 / x;
    vf64 near = u * (u - 1) * RATIO(GAMMALN, u) - keep_vf64(x < 1, logarithm) + 0.0;
    vf64 rest = fma_vf64(t, POLYNOMIAL(f64, GAMMALN_TAIL_f64, t * t), splat_f64(0.4189385332046728));
    return where_vf64(x < 10, near, fma_vf64(x - 0.5, logarithm - 1, rest));
}

MATH vf64 lgamma_vf64(vf64 x) {
    vf64 y = positive_lgamma_vf64(x);
    MEND(y, x > 0, lgamma_r(x[l], &(int){0}));
    return y;
}
MATH vf64 gammaln_vf64(vf64 x) { return where_vf64(x == -(f64)INFINITY, x, lgamma_vf64(x)); }

/* What reflection adds to psi(1 - x), or with `order` 1 to -trigamma(1 - x). */
COLD f64 reflection(f64 x, int order) {
    f64 angle = HALF_TURN * (x - rint(x));
    if (!(fabs(angle) > 0)) return order && x == x ? INFINITY : NAN;
    return order ? pow(HALF_TURN / sin(angle), 2) : -HALF_TURN / tan(angle);
}

MATH vf64 psi_vf64(vf64 given) {
    vf64 x = where_vf64(given < 0, 1 - given, given), u = where_vf64(x < 1, x, x - 1), t = 1 / x;
    vf64 near = (u - (PSI_ROOT_f64[0] - 1) - PSI_ROOT_f64[1]) * RATIO(PSI, u) - keep_vf64(x < 1, t);
    vf64 y = where_vf64(x < 10, near, log_vf64(x) - t * fma_vf64(t, POLYNOMIAL(f64, PSI_TAIL_f64, t * t), splat_f64(0.5)));
    MEND(y, ~(given < 0), y[l] + reflection(given[l], 0));
    return y;
}

MATH vf64 trigamma_vf64(vf64 given) {
    vf64 x = where_vf64(given < 0, 1 - given, given), t = 1 / where_vf64(x < 1, x + 1, x);
    vf64 y = t * RATIO(TRIGAMMA, t) + keep_vf64(x < 1, 1 / x / x);
    MEND(y, ~(given < 0), reflection(given[l], 1) - y[l]);
    return y;
}

COLD f64 erfcx_tail(f64 a) {
    f64 divisor = a;
    for (int k = 8; k > 0; k--) divisor = a + 0.5 * k / divisor;
    return 0.5641895835477563 / divisor;
}

INLINE vf64 falling_erfcx_vf64(vf64 a) {
    vf64 y = RATIO(ERFCX, a);
    MEND(y, a <= 30, erfcx_tail(a[l]));
    return where_vf64(a == 0, splat_f64(1), y);
}

/* exp(factor x^2), from the unrounded square */
INLINE vf64 exp_of_square_vf64(vf64 x, f64 factor) {
    vf64 a = at_most_vf64(abs_vf64(x), 40);
    return exp_vf64(factor * (a * a)) * (1 + factor * product_error_vf64(a, a));
}

MATH vf64 erfcx_vf64(vf64 x) {
    vf64 y = falling_erfcx_vf64(abs_vf64(x));
    return any_vf64(x < 0) ? where_vf64(x < 0, 2 * exp_of_square_vf64(x, 1) - y, y) : y;
}

MATH vf64 log_ndtr_vf64(vf64 x) {
    vf64 scaled = 0.5 * falling_erfcx_vf64(abs_vf64(x) * ROOT_OF_HALF), tail = scaled * exp_of_square_vf64(x, -0.5);
    vf64 rest = 1 - tail, logarithm = log_vf64(where_vf64(x < 0, scaled, rest));
    return where_vf64(x < 0, logarithm - 0.5 * x * x, -((tail - (1 - rest)) / rest - logarithm));
}

INLINE vf64 scaled_bessel_vf64(vf64 a, int order) {
    vf64 t = 1 / a, half = 0.5 * at_most_vf64(a, 16), z = half * half;
    vf64 y = (order ? POLYNOMIAL(f64, I1_f64, z) * half : POLYNOMIAL(f64, I0_f64, z)) * exp_vf64(-2 * half);
    if (!any_vf64(a > 16)) return y;
    vf64 tail = order ? POLYNOMIAL(f64, I1_TAIL_f64, t) : POLYNOMIAL(f64, I0_TAIL_f64, t);
    return where_vf64(a > 16, tail / sqrt_vf64(a), y);
}
MATH vf64 i0e_vf64(vf64 x) { return scaled_bessel_vf64(abs_vf64(x), 0); }
MATH vf64 i1e_vf64(vf64 x) { return copysign_vf64(scaled_bessel_vf64(abs_vf64(x), 1), x); }
MATH vf64 i0_vf64(vf64 x) { return i0e_vf64(x) * exp_vf64(abs_vf64(x)); }
MATH vf64 i1_vf64(vf64 x) { return i1e_vf64(x) * exp_vf64(abs_vf64(x)); }

#define IN_DOUBLE_1(name)                                                                       \
    MATH vf32 name##_vf32(vf32 x) {                                                             \
        Halves a = HALVES(x);                                                                   \
        for (int i = 0; i < 2; i++) a.half[i] = name##_vf64(a.half[i]);                         \
        return __builtin_convertvector(a.whole, vf32);                                          \
    }                                                                                           \
    MATH f64 name##_f64(f64 x) { return name##_vf64(splat_f64(x))[0]; }                         \
    INLINE f32 name##_f32(f32 x) { return name##_f64(x); }
#define IN_DOUBLE_2(name)                                                                       \
    MATH vf32 name##_vf32(vf32 x, vf32 y) {                                                     \
        Halves a = HALVES(x), b = HALVES(y);                                                    \
        for (int i = 0; i < 2; i++) a.half[i] = name##_vf64(a.half[i], b.half[i]);              \
        return __builtin_convertvector(a.whole, vf32);                                          \
    }                                                                                           \
    MATH f64 name##_f64(f64 x, f64 y) { return name##_vf64(splat_f64(x), splat_f64(y))[0]; }    \
    INLINE f32 name##_f32(f32 x, f32 y) { return name##_f64(x, y); }

IN_DOUBLE_2(hypot) IN_DOUBLE_2(arctan2) IN_DOUBLE_1(arctan) IN_DOUBLE_1(arcsin) IN_DOUBLE_1(arccos) IN_DOUBLE_1(tan)
IN_DOUBLE_1(sinh) IN_DOUBLE_1(cosh) IN_DOUBLE_1(log2) IN_DOUBLE_1(log10)
IN_DOUBLE_1(lgamma) IN_DOUBLE_1(gammaln) IN_DOUBLE_1(psi) IN_DOUBLE_1(trigamma) IN_DOUBLE_1(erfcx) IN_DOUBLE_1(log_ndtr)
IN_DOUBLE_1(i0) IN_DOUBLE_1(i1) IN_DOUBLE_1(i0e) IN_DOUBLE_1(i1e)
