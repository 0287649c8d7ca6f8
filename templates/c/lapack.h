/* The factorisations of `np.linalg`, by the LAPACK routines that it calls, and in double precision as it does.
   A complex number has a `width` of two items. Each routine returns nonzero to leave the call to NumPy. */

/* to = from.T, which takes a matrix between C's order and Fortran's */
static void turn(f64 *to, const f64 *from, i64 stride, i64 rows, i64 columns, int width) {
    if (width == 1) return turn_f64(to, rows, from, stride, rows, columns);
    for (i64 i = 0; i < rows; i++) for (i64 j = 0; j < columns; j++) memcpy(to + 2 * (j * rows + i), from + 2 * (i * stride + j), 16);
}

/* Runs the last arguments for each m by n matrix of `a`, with a Fortran `copy` of it and `items` more at `spare`. */
#define FOR_EACH_MATRIX(m, n, items, ...)                                                                         \
    if (!blas.dgemm || !least(m, n) || most(m, n) * least(m, n) > 1 << 27 || !all_finite_f64(a, count * m * n * width, 1)) return 1; \
    f64 *copy = malloc(8 * (m * n * width + (items))), *spare = copy + m * n * width;                             \
    int info = !copy;                                                                                             \
    around_lapack(least(m, n), most(m, n), 1);                                                                    \
    for (; count-- && !info; a += m * n * width) {                                                                \
        turn(copy, a, n, m, n, width);                                                                            \
        __VA_ARGS__                                                                                               \
    }                                                                                                             \
    around_lapack(least(m, n), most(m, n), -1);                                                                   \
    return free(copy), info != 0;

/* A call that first asks for the `length` of its `work`. */
#define WITH_WORK(real, complex) do {                                              \
    f64 asked[2], *work = asked;                                                   \
    for (int length = -1; !info; length = asked[0] + 1) {                          \
        if (length > 0 && !(work = malloc(8 * (i64)length * width))) info = 1;     \
        else width == 1 ? real : complex;                                          \
        if (length > 0) { free(work); break; }                                     \
    }                                                                              \
} while (0)

static int eigh(i64 count, i64 n, i64 columns, f64 *w, f64 *v, const f64 *a, int upper, int width) {
    i64 reals = width == 1 ? 0 : 1 + 5 * n + 2 * n * n, integers = 3 + 5 * n;
    char *side = upper ? "U" : "L";
    FOR_EACH_MATRIX(n, n, reals + integers,
        WITH_WORK(BLAS(dsyevd, 11)("V", side, INT(n), copy, INT(n), w, work, &length, spare, INT(integers), &info),
                  BLAS(zheevd, 13)("V", side, INT(n), copy, INT(n), w, work, &length, spare, INT(reals), spare + reals, INT(integers), &info));
        turn(v, copy, n, n, n, width);
        w += n, v += n * n * width;
    )
}

/* Of m rows. `left` columns of u and `right` rows of vh are wanted. */
static int svd(i64 count, i64 n, i64 columns, f64 *u, f64 *s, f64 *vh, const f64 *a, i64 m, i64 left, i64 right, int width) {
    i64 k = least(m, n), reals = width == 1 ? 0 : k * (5 * k + 7 + 2 * most(m, n));
    char *job = left == m && right == n ? "A" : "S";
    FOR_EACH_MATRIX(m, n, (m * left + right * n) * width + reals + 4 * k,
        f64 *x = spare, *y = x + m * left * width, *rest = y + right * n * width;
        WITH_WORK(BLAS(dgesdd, 14)(job, INT(m), INT(n), copy, INT(m), s, x, INT(m), y, INT(right), work, &length, rest, &info),
                  BLAS(zgesdd, 15)(job, INT(m), INT(n), copy, INT(m), s, x, INT(m), y, INT(right), work, &length, rest, rest + reals, &info));
        turn(u, x, m, left, m, width), turn(vh, y, right, n, right, width);
        u += m * left * width, s += k, vh += right * n * width;
    )
}

#define ARGUMENTS(...) (__VA_ARGS__, INT(m), scales, work, &length, &info)

/* Of m rows. q gets `kept` columns. */
static int qr(i64 count, i64 n, i64 columns, f64 *q, f64 *r, const f64 *a, i64 m, i64 kept, int width) {
    i64 k = least(m, n);
    FOR_EACH_MATRIX(m, n, (m * kept + k) * width,
        f64 *scales = spare + m * kept * width;
        WITH_WORK(BLAS(dgeqrf, 8)ARGUMENTS(INT(m), INT(n), copy), BLAS(zgeqrf, 8)ARGUMENTS(INT(m), INT(n), copy));
        turn(r, copy, m, n, kept, width);
        for (i64 i = 0; i < kept; i++) memset(r + i * n * width, 0, 8 * least(i, n) * width);
        memcpy(spare, copy, 8 * m * k * width);
        WITH_WORK(BLAS(dorgqr, 9)ARGUMENTS(INT(m), INT(kept), INT(k), spare), BLAS(zungqr, 9)ARGUMENTS(INT(m), INT(kept), INT(k), spare));
        turn(q, spare, m, kept, m, width);
        q += m * kept * width, r += kept * n * width;
    )
}

/* The results are complex. For a real matrix, LAPACK packs a conjugate pair of vectors into two real ones. */
static int eig(i64 count, i64 n, i64 columns, f64 *w, f64 *v, const f64 *a, int width) {
    FOR_EACH_MATRIX(n, n, n * n * width + 2 * n,
        f64 *real = spare + n * n * width, *imaginary = real + n;
        WITH_WORK(BLAS(dgeev, 14)("N", "V", INT(n), copy, INT(n), real, imaginary, NULL, INT(1), spare, INT(n), work, &length, &info),
                  BLAS(zgeev, 14)("N", "V", INT(n), copy, INT(n), w, NULL, INT(1), spare, INT(n), work, &length, real, &info));
        if (width == 2) turn(v, spare, n, n, n, width);
        else for (i64 j = 0; j < n && !info; j++) {
            const f64 *first = spare + (j - (imaginary[j] < 0)) * n;
            w[2 * j] = real[j], w[2 * j + 1] = imaginary[j];
            for (i64 i = 0; i < n; i++)
                v[2 * (i * n + j)] = first[i], v[2 * (i * n + j) + 1] = imaginary[j] == 0 ? 0 : copysign(1, imaginary[j]) * first[n + i];
        }
        w += 2 * n, v += 2 * n * n;
    )
}

static int slogdet(i64 count, i64 n, i64 columns, f64 *sign, f64 *logarithm, const f64 *a, int width) {
    FOR_EACH_MATRIX(n, n, n,
        int *swaps = (int *)spare, singular;
        (width == 1 ? BLAS(dgetrf, 6) : BLAS(zgetrf, 6))(INT(n), INT(n), copy, INT(n), swaps, &singular);
        f64 product[2] = {!singular, 0}, sum = singular ? -INFINITY : 0;
        for (i64 i = 0; i < n && !singular; i++) {
            f64 *pivot = copy + i * (n + 1) * width, x = pivot[0], y = width == 2 ? pivot[1] : 0, size = hypot(x, y);
            x /= swaps[i] == i + 1 ? size : -size, y /= swaps[i] == i + 1 ? size : -size, sum += log(size);
            f64 real = product[0] * x - product[1] * y;
            product[1] = product[0] * y + product[1] * x, product[0] = real;
        }
        memcpy(sign, product, 8 * width);
        sign += width, *logarithm++ = sum;
    )
}
