/* Functions of T that the C library lacks, and its products. */

INLINE T where_T(int truth, T a, T b) { return truth ? a : b; }
INLINE T keep_T(int truth, T x) { return truth ? x : 0; }
INLINE T maximum_T(T a, T b) { return a >= b || isnan(a) ? a : b; }
INLINE T minimum_T(T a, T b) { return a <= b || isnan(a) ? a : b; }
INLINE T sign_T(T x) { return isnan(x) ? x : (T)((x > 0) - (x < 0)); }

/* The slope of maximum(a, b) in a */
INLINE T share_T(T a, T b) { return a == b ? (T)0.5 : (T)(a > b); }

/* Exactly 0 where a is 0, even if b is inf or NaN: a discarded value has no say in a gradient. */
INLINE T absorb_T(T a, T b) { return a != 0 ? a * b : 0; }
INLINE T absorb_both_T(T a, T b) { return a != 0 && b != 0 ? a * b : 0; }
INLINE T absorb_divide_T(T a, T b) { return a != 0 ? a / b : 0; }

/* Adds to a long sum, and gathers in `error` what rounding takes from it. */
INLINE void accumulate_T(T *total, T *error, T x) {
    const T before = *total, taken = (*total += x) - before;
    *error += (before - (*total - taken)) + (x - taken);
}

INLINE T corrected_T(T total, T error) { return isfinite(error) ? total + error : total; }

/* Python's %, which takes the divisor's sign */
static T modulo_T(T a, T b) {
    const T rest = fmod_T(a, b);
    return rest == 0 ? copysign_T(0, b) : rest + ((rest < 0) != (b < 0) ? b : 0);
}

static T floor_divide_T(T a, T b) {
    const T rest = fmod_T(a, b), whole = rint_T((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
    return b == 0 ? a / b : whole == 0 ? copysign_T(0, a / b) : whole;
}

INLINE T expit_T(T x) { return x >= 0 ? 1 / (1 + exp_T(-x)) : exp_T(x) / (1 + exp_T(x)); }
INLINE T logaddexp_T(T a, T b) { return maximum_T(a, b) + log1p_T(a == b ? 1 : exp_T(-abs_T(a - b))); }
INLINE T log_expit_T(T x) { return -logaddexp_T(-x, 0); }
INLINE T ndtr_T(T x) { return (T)(0.5 * erfc(-ROOT_OF_HALF * x)); }

/* y -= factor * x */
INLINE void take_multiple_T(i64 n, T *y, T factor, const T *x) {
    for (i64 i = 0; i < n; i++) y[i] -= factor * x[i];
}

/* One element of a product, in which a 0 may silence an inf or NaN. */
static T careful_sum_T(i64 k, int flags, const T *a, i64 a_step, const T *b, i64 b_step) {
    T sum = 0;
    for (i64 p = 0; p < k; p++, a += a_step, b += b_step)
        sum += (flags & A_ABSORBS && *a == 0) || (flags & B_ABSORBS && *b == 0) ? 0 : *a * *b;
    return sum;
}

#ifdef MODEL__BLAS
#ifdef __cplusplus
extern "C"
#endif
void gemm_T(const char *, const char *, const int *, const int *, const int *, const T *, const T *, const int *,
    const T *, const int *, const T *, T *, const int *, size_t, size_t);

/* Returns whether BLAS could do it, with no NaN that a 0 should have silenced. It sees each matrix transposed. */
static int product_by_blas_T(i64 m, i64 n, i64 k, int flags, Matrix c, Matrix a, Matrix b) {
    const i64 a_stride = a.column == 1 ? a.row : a.row == 1 ? a.column : 0;
    const i64 b_stride = b.column == 1 ? b.row : b.row == 1 ? b.column : 0;
    if (c.column != 1 || c.row < n || a_stride < (a.column == 1 ? k : m) || b_stride < (b.column == 1 ? n : k)) return 0;
    if (least(least(m, n), k) < 16 || most(most(a_stride, b_stride), most(c.row, most(m, k))) > INT32_MAX) return 0;
    if (flags & ADDING && flags & (A_ABSORBS | B_ABSORBS)) return 0;
    const int sizes[] = {(int)n, (int)m, (int)k, (int)b_stride, (int)a_stride, (int)c.row};
    const T one = 1, kept = flags & ADDING ? 1 : 0;
    gemm_T(b.column == 1 ? "N" : "T", a.column == 1 ? "N" : "T", sizes, sizes + 1, sizes + 2, &one,
        (const T *)b.start, sizes + 3, (const T *)a.start, sizes + 4, &kept, (T *)c.start, sizes + 5, 1, 1);
    for (i64 i = 0; flags & (A_ABSORBS | B_ABSORBS) && i < m; i++) for (i64 j = 0; j < n; j++)
        if (isnan(((const T *)c.start)[i * c.row + j])) return 0;
    return 1;
}
#endif

/* c = a @ b, or with ADDING c += a @ b. A panel of b is copied, so that the compiler can use vectors along it. */
static void product_T(i64 m, i64 n, i64 k, int flags, Matrix c, Matrix a, Matrix b) {
    enum { ROWS = 4, COLUMNS = 64 / sizeof(T), DEPTH = 128 };
#ifdef MODEL__BLAS
    if (product_by_blas_T(m, n, k, flags, c, a, b)) return;
#endif
#ifdef MODEL__THREADS
#pragma omp parallel for num_threads(MODEL__THREADS) if (flags & THREADED && (f64)m * (f64)n * (f64)k > 1e6)
#endif
    for (i64 left = 0; left < n; left += COLUMNS) for (i64 start = 0; start < most(k, 1); start += DEPTH) {
        const i64 depth = least(DEPTH, k - start), columns = least(COLUMNS, n - left);
        const T *right = (const T *)b.start + start * b.row + left * b.column;
        T panel[DEPTH][COLUMNS];
        for (i64 p = 0; p < depth; p++) for (i64 j = 0; j < COLUMNS; j++)
            panel[p][j] = j < columns ? right[p * b.row + j * b.column] : 0;
        for (i64 top = 0; top < m; top += ROWS) {
            const T *rows[ROWS];
            T sums[ROWS][COLUMNS] = {{0}};
            for (i64 i = 0; i < ROWS; i++) rows[i] = (const T *)a.start + least(top + i, m - 1) * a.row + start * a.column;
            for (i64 p = 0, at = 0; p < depth; p++, at += a.column) for (i64 j = 0; j < COLUMNS; j++) {
                sums[0][j] += rows[0][at] * panel[p][j], sums[1][j] += rows[1][at] * panel[p][j];
                sums[2][j] += rows[2][at] * panel[p][j], sums[3][j] += rows[3][at] * panel[p][j];
            }
            for (i64 i = 0; i < least(ROWS, m - top); i++) for (i64 j = 0; j < columns; j++) {
                T *to = (T *)c.start + (top + i) * c.row + (left + j) * c.column, sum = sums[i][j];
                if (isnan(sum)) sum = careful_sum_T(depth, flags, rows[i], a.column, &panel[0][j], COLUMNS);
                *to = flags & ADDING || start ? *to + sum : sum;
            }
        }
    }
}

ROUTINE(power_table_T, T *table, const T *x, i64 length) {
    for (; count--; x++) {
        f64 power = 1;
        for (i64 i = 0; i < length; i++, power *= *x) *table++ = (T)power;
    }
    return 0;
}

ROUTINE(searchsorted_T, i64 *found, const T *sorted, const T *x, int right) {
    for (i64 i = 0; i < count; i++) {
        i64 low = 0;
        for (i64 high = n; low < high;) {
            const i64 middle = low + (high - low) / 2;
            if (is_past_T(x[i], sorted[middle], right)) low = middle + 1;
            else high = middle;
        }
        found[i] = low;
    }
    return 0;
}

/* `lfilter` with n taps and `delays` of feedback, from a state of `columns` */
ROUTINE(recursive_filter_T, T *y, const T *b, const T *feedback, const T *x, const T *zi, i64 delays, i64 rows, i64 length, f64 *spare) {
    for (; count--; b += n, feedback += delays) for (i64 row = 0; row < rows; row++, zi += columns) {
        for (i64 k = 0; k <= columns; k++) spare[k] = k < columns ? zi[k] : 0;
        for (i64 i = 0; i < length; i++) {
            const f64 given = *x++, made = spare[0] + b[0] * given;
            for (i64 k = 0; k < columns; k++)
                spare[k] = spare[k + 1] + (k + 1 < n ? b[k + 1] * given : 0) - (k < delays ? feedback[k] * made : 0);
            *y++ = (T)made;
        }
    }
    return 0;
}

/* Fourier transforms of lines of n into lines of `columns`. A length that is no power of two becomes a convolution. */
ROUTINE(fourier_T, T *y, const T *x, const T *scale, int inverse, int real, f64 *spare) {
    const i64 length = real && inverse ? columns : n;
    const f64 sign = inverse ? -1 : 1;
    i64 size = 1;
    while (size < (length & (length - 1) ? 2 * length - 1 : length)) size *= 2;
    f64 *z = spare, *turns = z + 2 * size, *filter = turns + size, *chirp = filter + 2 * size;
    for (i64 k = 0; k + 1 < size; k += 2) turns[k] = cos(HALF_TURN * k / size), turns[k + 1] = -sin(HALF_TURN * k / size);
    if (size > length) {
        memset(filter, 0, 2 * size * sizeof(f64));
        for (i64 k = 0; k < length; k++) {
            const f64 angle = HALF_TURN * (f64)(k * k % (2 * length)) / length;
            filter[2 * k] = filter[2 * ((size - k) % size)] = (chirp[2 * k] = cos(angle)) / size;
            filter[2 * k + 1] = filter[2 * ((size - k) % size) + 1] = -(chirp[2 * k + 1] = -sin(angle)) / size;
        }
        halved_transform(filter, size, turns);
    }
    for (; count--; x += real && !inverse ? n : 2 * n) {
        memset(z, 0, 2 * size * sizeof(f64));
        for (i64 k = 0; k < length; k++) { /* the inverse is the conjugate of the conjugate's transform */
            const i64 from = real && inverse && 2 * k > length ? length - k : k;
            if (real && !inverse) z[2 * k] = x[k];
            else if (from < n) z[2 * k] = x[2 * from], z[2 * k + 1] = (from == k ? sign : -sign) * x[2 * from + 1];
            if (size > length) multiply_pair(z + 2 * k, chirp + 2 * k);
        }
        halved_transform(z, size, turns);
        if (size > length) {
            for (i64 k = 0; k < size; k++) multiply_pair(z + 2 * k, filter + 2 * k), z[2 * k + 1] *= -1;
            halved_transform(z, size, turns);
            for (i64 k = 0; k < length; k++) z[2 * k + 1] *= -1, multiply_pair(z + 2 * k, chirp + 2 * k);
        }
        for (i64 k = 0; k < columns; k++) {
            *y++ = (T)(*scale * z[2 * k]);
            if (!(real && inverse)) *y++ = real && (k == 0 || 2 * k == n) ? 0 : (T)(*scale * sign * z[2 * k + 1]);
        }
    }
    return 0;
}
