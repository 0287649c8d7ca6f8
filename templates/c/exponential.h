/* The exponential of a matrix of T: Taylor's series for a scaled matrix, and then squares. */

/* c = a @ b */
static __attribute__((unused)) void square_product_T(i64 n, T *restrict c, const T *a, const T *b) {
    if (sizeof(T) == sizeof(f64))
        return gf->product_f64(n, n, n, THREADED, (Matrix){c, n, 1}, (Matrix){a, n, 1}, (Matrix){b, n, 1});
    const vf64 *x = (const vf64 *)a, *y = (const vf64 *)b;
    for (i64 i = 0; i < n; i += 2) for (i64 j = 0; j < n; j += 4) { /* a last tile repeats rows and columns */
        vf64 sums[2][4] = {{{0}}};
        for (i64 k = 0; k < n; k++) UNROLLED for (int t = 0; t < 8; t++) {
            vf64 *sum = &sums[t / 4][t % 4];
            *sum = fma_vf64(x[least(i + t / 4, n - 1) * n + k], y[k * n + least(j + t % 4, n - 1)], *sum);
        }
        UNROLLED for (int t = 0; t < 8; t++) ((vf64 *)c)[least(i + t / 4, n - 1) * n + least(j + t % 4, n - 1)] = sums[t / 4][t % 4];
    }
}

INLINE T row_norm_T(i64 n, const T *a) {
    T largest = {0};
    for (i64 i = 0; i < n; i++) {
        T sum = {0};
        for (i64 j = 0; j < n; j++) sum += abs_T(a[i * n + j]);
        largest = maximum_T(largest, sum);
    }
    return largest;
}

/* In place, with room for five more matrices after it. Returns nonzero for a matrix that is huge or not finite. */
static __attribute__((unused)) int exponential_T(i64 n, T *a) {
    static const f64 terms[] = {
        0, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880, 1. / 3628800,
        1. / 39916800, 1. / 479001600, 1. / 6227020800, 1. / 87178291200, 1. / 1307674368000, 1. / 20922789888000,
        1. / 355687428096000, 1. / 6402373705728000, 1. / 121645100408832000.};
    const i64 size = n * n;
    T *second = a + size, *third = second + size, *fourth = third + size, *x = fourth + size, *spare = x + size;
    if (any_T(row_norm_T(n, a) * 7.5e255 * 0 != 0)) return 1;
    square_product_T(n, second, a, a), square_product_T(n, third, second, a), square_product_T(n, fourth, second, second);

    /* The norms of powers bound the series' error, and do not scale a matrix that is far from normal too much. */
    const T zero = {0};
    T one = zero + 1, scale = one, reach = row_norm_T(n, third) / 2, further = row_norm_T(n, fourth) / 2.5;
    for (T cube = one; any_T((reach * cube > 1) | (further * cube * scale > 1)); cube = scale * scale * scale)
        scale = where_T((reach * cube > 1) | (further * cube * scale > 1), scale / 2, scale);
    const T square = scale * scale;
    for (i64 i = 0; i < size; i++) a[i] *= scale, second[i] *= square, third[i] *= square * scale, fourth[i] *= square * square;
    memset(spare, 0, size * sizeof(T));
    for (const f64 *c = terms + 16;; c -= 4) {
        for (i64 i = 0; i < size; i++) x[i] = spare[i] + c[3] * third[i] + c[2] * second[i] + c[1] * a[i];
        for (i64 i = 0; i < n; i++) x[i * n + i] += c[0];
        if (c == terms) break;
        square_product_T(n, spare, fourth, x);
    }

    /* The diagonal is also kept as its distance from 1, which squares would round away in a stiff matrix. */
    T *excess = second;
    memcpy(a, x, size * sizeof(T));
    for (i64 i = 0; i < n; i++) excess[i] = a[i * n + i], a[i * n + i] += 1;
    for (; any_T(scale < 1); scale *= 2) {
        square_product_T(n, x, a, a);
        for (i64 i = 0; i < n; i++) {
            T next = excess[i] * (2 + excess[i]);
            for (i64 k = 0; k < n; k++) if (k != i) next += a[i * n + k] * a[k * n + i];
            T *own = x + i * n + i, far = maximum_T(abs_T(excess[i]), abs_T(next));
            excess[i] = where_T(far < 0.5, next, *own - 1), *own = where_T(far < 0.5, 1 + next, *own);
        }
        for (i64 i = 0; i < size; i++) a[i] = where_T(scale < 1, x[i], a[i]);
    }
    return 0;
}
