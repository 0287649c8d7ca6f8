/* Ufuncs whose own loops the native back end calls. Each has its ufunc's name. */

INLINE f64 xlogy_f64(f64 x, f64 y) { return x == 0 && !isnan(y) ? 0 : x * log(y); }
INLINE f64 xlog1py_f64(f64 x, f64 y) { return x == 0 && !isnan(y) ? 0 : x * log1p(y); }
INLINE f64 entr_f64(f64 x) { return x < 0 ? -INFINITY : -xlogy_f64(x, x); }
INLINE f64 logit_f64(f64 p) { return p > 0.3 && p < 0.65 ? 2 * atanh(2 * p - 1) : log(p / (1 - p)); }
INLINE f64 exprel_f64(f64 x) { return x == 0 ? 1 : x > 717 ? INFINITY : expm1(x) / x; }
INLINE f64 gamma_f64(f64 x) { return tgamma(x); }
INLINE f64 rgamma_f64(f64 x) { return x <= 0 && x == floor(x) ? 0 : 1 / tgamma(x); }
INLINE f64 exp10_f64(f64 x) { return pow(10, x); }
INLINE f64 float_power_f64(f64 x, f64 y) { return pow(x, y); }
INLINE f64 heaviside_f64(f64 x, f64 at_zero) { return x == 0 ? at_zero : isnan(x) ? x : x > 0; }
INLINE f64 logaddexp2_f64(f64 a, f64 b) { return a == b ? a + 1 : maximum_f64(a, b) + log1p(exp2(-fabs(a - b))) / log(2); }

static f64 rel_entr_f64(f64 x, f64 y) {
    if (!(x > 0 && y > 0)) return isnan(x + y) ? NAN : x == 0 && y >= 0 ? 0 : INFINITY;
    return x * (x / y > 0.5 && x / y < 2 ? log1p((x - y) / y) : isnormal(x / y) ? log(x / y) : log(x) - log(y));
}

INLINE f64 kl_div_f64(f64 x, f64 y) { return x > 0 && y > 0 ? rel_entr_f64(x, y) - x + y : x == 0 && y >= 0 ? y : rel_entr_f64(x, y); }

/* Where one argument is far the larger, the two large logarithms are subtracted as a series. */
static f64 betaln_f64(f64 a, f64 b) {
    const f64 x = fmax(a, b), y = fmin(a, b), c = y * (1 - y);
    if (!(x > 1e6 && x > 1e6 * fabs(y))) return lgamma_f64(a) + lgamma_f64(b) - lgamma_f64(a + b);
    return lgamma_f64(y) - y * log(x) + c / (2 * x) + c * (1 - 2 * y) / (12 * x * x) - c * c / (12 * x * x * x);
}

/* By Newton's method on the logarithm of the smaller tail, which is concave, so that the steps go one way. */
static f64 ndtri_f64(f64 p) {
    const f64 tail = fmin(p, 1 - p);
    if (!(tail > 0)) return tail == 0 ? copysign(INFINITY, p - 0.5) : NAN;
    f64 x = -sqrt(-2 * log(2 * tail));
    for (int i = 0; i < 8; i++) {
        const f64 excess = x > -1 ? log1p((erf(x * ROOT_OF_HALF) + (1 - 2 * tail)) / (2 * tail)) : log_ndtr_f64(x) - log(tail);
        x -= excess * erfcx_f64(-x * ROOT_OF_HALF) * sqrt(HALF_TURN / 2);
    }
    return p < 0.5 ? x : 0 - x;
}

INLINE f64 erfcinv_f64(f64 y) { return -ROOT_OF_HALF * ndtri_f64(y / 2); }
