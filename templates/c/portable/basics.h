/* Exported C takes what it uses from these files, and from the native ones where these have no such definition. */

typedef struct { void *array; i64 size; } Word;

/* Of a product */
enum { ADDING = 1, A_ABSORBS = 2, B_ABSORBS = 4, THREADED = 8, MAY_USE_BLAS = 16, SYMMETRIC = 128 };

INLINE Matrix matrix(const void *start, i64 row, i64 column) {
    Matrix made = {start, row, column};
    return made;
}

INLINE i64 count_true(const b8 *mask, i64 n) {
    i64 count = 0;
    for (i64 i = 0; i < n; i++) count += mask[i] != 0;
    return count;
}

INLINE void find_true(const b8 *mask, i64 n, i64 *found, i64 count) {
    for (i64 i = 0, k = 0; i < n && k < count; i++) if (mask[i]) found[k++] = i;
}

#define ROOT_OF_HALF 0.7071067811865476
#define POLYNOMIAL(type, table, x) polynomial(table, sizeof table / sizeof(type), x)
#define MEND(y, ordinary, value) if (!(ordinary)) y = (value)

INLINE f64 polynomial(const f64 *c, size_t n, f64 x) {
    f64 sum = c[--n];
    while (n) sum = sum * x + c[--n];
    return sum;
}

INLINE f64 at_most_f64(f64 x, f64 limit) { return x > limit ? limit : x; }
INLINE f64 product_error_f64(f64 a, f64 b) { return fma(a, b, -(a * b)); }

/* The C library's lgamma writes to a global variable. */
static f64 lgamma_f64(f64 x) {
    if (!(x <= 0)) return positive_lgamma_f64(x);
    if (x == floor(x)) return INFINITY;
    return log(HALF_TURN / fabs(sin(HALF_TURN * (x - rint(x))))) - positive_lgamma_f64(1 - x);
}

static int all_finite(const f64 *x, i64 count) {
    while (count > 0 && isfinite(x[count - 1])) count--;
    return count <= 0;
}

INLINE void swap_items(f64 *a, f64 *b, i64 count) {
    for (i64 i = 0; i < count; i++) {
        f64 kept = a[i];
        a[i] = b[i], b[i] = kept;
    }
}

INLINE f64 dot(const f64 *a, const f64 *b, i64 count) {
    f64 sum = 0;
    for (i64 i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

INLINE void rotate(f64 *a, f64 *b, i64 count, i64 stride, f64 cosine, f64 sine) {
    for (i64 i = 0; i < count * stride; i += stride) {
        f64 x = a[i], y = b[i];
        a[i] = cosine * x - sine * y, b[i] = sine * x + cosine * y;
    }
}

/* LU factors of the first n columns in place, with row pivoting. Returns the swaps' sign, or 0 at a pivot of 0. */
static int eliminate(f64 *a, i64 rows, i64 n, i64 width, i32 *swaps) {
    int sign = 1;
    for (i64 k = 0; k < least(rows, n); k++) {
        f64 *pivot = a + k * width;
        i64 best = k;
        for (i64 i = k + 1; i < rows; i++) best = fabs(a[i * width + k]) > fabs(a[best * width + k]) ? i : best;
        if (swaps) swaps[k] = (i32)best;
        if (best != k) swap_items(pivot, a + best * width, width), sign = -sign;
        if (pivot[k] == 0) sign = 0;
        for (f64 *row = pivot + width; pivot[k] != 0 && row < a + rows * width; row += width) {
            if (row[k] != 0) take_multiple_f64(width - k - 1, row + k + 1, row[k] /= pivot[k], pivot + k + 1);
        }
    }
    return sign;
}

/* Solves for the columns of x in place. Row i of `bands` starts at column i - below, and has room for fill. */
static int solve_in_band(f64 *bands, i64 n, i64 below, i64 above, f64 *x, i64 columns) {
    const i64 step = 2 * below + above;
    for (i64 k = 0; k < n; k++) {
        f64 *pivot = bands + k * (step + 1) + below;
        i64 rows = least(below, n - 1 - k), length = least(below + above + 1, n - k), best = 0;
        for (i64 i = 1; i <= rows; i++) best = fabs(pivot[i * step]) > fabs(pivot[best * step]) ? i : best;
        swap_items(pivot, pivot + best * step, length);
        swap_items(x + k * columns, x + (k + best) * columns, columns);
        for (i64 i = 1; i <= rows; i++) {
            f64 factor = pivot[i * step] / *pivot;
            take_multiple_f64(length, pivot + i * step, factor, pivot);
            take_multiple_f64(columns, x + (k + i) * columns, factor, x + k * columns);
        }
    }
    for (i64 k = n - 1; k >= 0; k--) {
        const f64 *pivot = bands + k * (step + 1) + below;
        for (i64 i = 1; i < least(below + above + 1, n - k); i++)
            take_multiple_f64(columns, x + k * columns, pivot[i], x + (k + i) * columns);
        for (i64 j = 0; j < columns; j++) x[k * columns + j] /= *pivot;
    }
    return !all_finite(x, n * columns);
}

/* Makes row `done` a unit vector that is orthogonal to the rows before it. */
static void extend_basis(f64 *rows, i64 done, i64 length) {
    f64 *row = rows + done * length, least_used = 2;
    i64 best = 0;
    for (i64 j = 0; j < length; j++) {
        f64 used = 0;
        for (i64 i = 0; i < done; i++) used += rows[i * length + j] * rows[i * length + j];
        if (used < least_used) least_used = used, best = j;
    }
    for (i64 j = 0; j < length; j++) row[j] = j == best;
    for (i64 i = 0; i < 2 * done; i++) {
        const f64 *other = rows + i % done * length;
        take_multiple_f64(length, row, dot(row, other, length), other);
    }
    const f64 size = sqrt(dot(row, row, length));
    for (i64 j = 0; j < length; j++) row[j] /= size;
}

/* The transform of pairs of reals, in place, for a power of two. `turns` has the first half of the circle. */
static void halved_transform(f64 *z, i64 n, const f64 *turns) {
    for (i64 i = 1, j = 0; i < n; i++) {
        for (i64 bit = n / 2; !((j ^= bit) & bit);) bit /= 2;
        if (i < j) swap_items(z + 2 * i, z + 2 * j, 2);
    }
    for (i64 half = 1; half < n; half *= 2) for (i64 start = 0; start < n; start += 2 * half) {
        for (i64 k = 0; k < half; k++) {
            f64 *a = z + 2 * (start + k), *b = a + 2 * half, turned[2] = {b[0], b[1]};
            multiply_pair(turned, turns + k * (n / half));
            b[0] = a[0] - turned[0], b[1] = a[1] - turned[1], a[0] += turned[0], a[1] += turned[1];
        }
    }
}

INLINE void multiply_pair(f64 *z, const f64 *by) {
    const f64 real = z[0] * by[0] - z[1] * by[1];
    z[1] = z[0] * by[1] + z[1] * by[0], z[0] = real;
}

static void square_product_f64(i64 n, f64 *c, const f64 *a, const f64 *b) {
    product_f64(n, n, n, THREADED, matrix(c, n, 1), matrix(a, n, 1), matrix(b, n, 1));
}
