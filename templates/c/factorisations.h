/* Factorisations and solves of T. Fortran sees each matrix transposed. NumPy is left to raise, and to mend NaNs. */

#define TYPED(name, count) ((void (*)(ARGUMENTS_##count))(sizeof(T) == 8 ? blas.d##name : blas.s##name))

static void around_lapack_T(Call *call, i64 n, i64 columns, int change) {
    if (change > 0 && (!blas.dgemm || most(n, columns) > INT32_MAX)) leave_to_numpy(call);
    around_lapack(n, columns, change);
}

static int all_finite_T(const T *x, i64 count, i64 stride) {
    int finite = 1;
    for (i64 i = 0; i < count; i++) finite &= x[i * stride] - x[i * stride] == 0;
    return finite;
}

#define SUBTRACTED (ADDING | NEGATED | THREADED)
#define HALF(n) (n > 2 * W ? (n / 2 + W - 1) / W * W : n / 2)

/* Solves a @ x = x for a triangle of size n, by halves, so that nearly all the work is in products. */
static void substitute_rows_T(i64 n, i64 columns, T *x, i64 stride, Matrix a, int lower, int unit) {
    const T *corner = a.start;
    if (n == 1) {
        for (i64 j = 0; !unit && j < columns; j += W) store_T(x + j, least(columns - j, W), load_T(x + j, least(columns - j, W)) / *corner);
        return;
    }
    i64 k = HALF(n), starts[] = {lower ? 0 : k, lower ? k : 0}, lengths[] = {lower ? k : n - k, lower ? n - k : k};
    for (int half = 0; half < 2; half++) {
        T *own = x + starts[half] * stride;
        Matrix link = {corner + starts[1] * a.row + starts[0] * a.column, a.row, a.column};
        if (half) product_T(lengths[1], columns, lengths[0], SUBTRACTED, (Matrix){own, stride, 1}, link, (Matrix){x + starts[0] * stride, stride, 1});
        substitute_rows_T(lengths[half], columns, own, stride, (Matrix){corner + starts[half] * (a.row + a.column), a.row, a.column}, lower, unit);
    }
}

/* The upper factor, in place of the upper triangle. Returns whether there is one. */
static __attribute__((unused)) int factorise_T(T *u, i64 n, i64 stride) {
    if (n == 1) return *u > 0 && (*u = sqrt(*u), 1);
    i64 k = HALF(n), m = n - k;
    if (!factorise_T(u, k, stride)) return 0;
    substitute_rows_T(k, m, u + k, stride, (Matrix){u, 1, stride}, 1, 0);
    product_T(m, m, k, SUBTRACTED | UPPER, (Matrix){u + k * stride + k, stride, 1}, (Matrix){u + k, 1, stride}, (Matrix){u + k, stride, 1});
    return factorise_T(u + k * stride + k, m, stride);
}

/* As in NumPy, the work is done in double precision. */
static void cholesky_T(Call *call, i64 count, i64 n, i64 columns, T *factor, const T *a) {
    f64 *u = sizeof(T) == 8 ? NULL : allocate(call, 8.0 * n * n);
    for (; n && count--; factor += n * n, a += n * n) {
        turn_T(factor, n, a, n, n, n);
        for (i64 i = 0; u && i < n * n; i++) u[i] = factor[i];
        if (!factorise_f64(u ? u : (f64 *)factor, n, n)) leave_to_numpy(call);
        for (i64 i = 0; u && i < n * n; i++) factor[i] = u[i];
        mirror_T(factor, n, n);
        for (i64 i = 0; i < n; i++) memset(factor + i * n + i + 1, 0, (n - i - 1) * sizeof(T));
    }
    if (u) release(call, u);
}

/* Reverses the factorisation of a block of size n. It reads the upper triangle of g, and leaves the result in both,
   with the diagonal doubled. */
static void reverse_cholesky_T(T *g, const T *l, i64 n, i64 stride) {
    if (n == 1) return (void)(*g /= *l);
    i64 k = HALF(n), m = n - k;
    T *below = g + k * stride;
    Matrix across = {l + k * stride, 1, stride};
    reverse_cholesky_T(below + k, l + k * stride + k, m, stride);
    product_T(k, m, m, SUBTRACTED, (Matrix){g + k, stride, 1}, across, (Matrix){below + k, stride, 1});
    substitute_rows_T(k, m, g + k, stride, (Matrix){l, 1, stride}, 0, 0);
    turn_T(below, stride, g + k, stride, k, m);
    product_T(k, k, m, SUBTRACTED | UPPER, (Matrix){g, stride, 1}, across, (Matrix){below, stride, 1});
    reverse_cholesky_T(g, l, k, stride);
}

static void cholesky_gradient_T(Call *call, i64 count, i64 n, i64 columns, T *d_a, const T *factor, const T *g) {
    for (; n && count--; d_a += n * n, factor += n * n, g += n * n) {
        turn_T(d_a, n, g, n, n, n);
        reverse_cholesky_T(d_a, factor, n, n);
        for (i64 i = 0; i < n; i++) d_a[i * n + i] /= 2, memset(d_a + i * n + i + 1, 0, (n - i - 1) * sizeof(T));
        if (!all_finite_T(d_a, n, n + 1)) leave_to_numpy(call);
    }
}

static void solve_triangular_T(
    Call *call, i64 count, i64 n, i64 columns, T *x, const T *a, const T *b, int transposed, int lower, int unit, int cotangent
) {
    for (i64 i = 0; !unit && i < count * n; i++) if (a[i * n + i % n] == 0) leave_to_numpy(call);
    i64 total = count * n * columns;
    char *side = lower != transposed ? "U" : "L", *diagonal = unit ? "U" : "N";
    memcpy(x, b, total * sizeof(T));
    if (columns == 1 && !blas.dgemm) leave_to_numpy(call);
    for (T *y = x; y < x + total; y += n * columns, a += n * n) {
        if (columns == 1) TYPED(trsv, 8)(side, transposed ? "N" : "T", diagonal, INT(n), (P)a, INT(n), y, INT(1));
        else substitute_rows_T(n, columns, y, columns, (Matrix){a, transposed ? 1 : n, transposed ? n : 1}, lower, unit);
    }
    if (cotangent && !all_finite_T(x, total, 1)) leave_to_numpy(call);
}

/* LAPACK's LU factors of a matrix that is given by columns, and then a row of the swaps. Zeros are skipped, so that a
   banded matrix costs little more than reading it. */
static void decompose_T(Call *call, i64 count, i64 n, i64 columns, T *lu, const T *a) {
    i64 filled = 0;
    for (i64 i = 0; i < n * n; i++) filled += (lu[i] = a[i]) != 0;
    if (sizeof(T) == 8 && n > 4 * SMALL_MATRIX && filled > n * n / 8) {
        f64 *unused = memset(allocate(call, 12.0 * n), 0, 8 * n);
        int info, *swaps = (int *)(unused + n);
        around_lapack_T(call, n, 1, 1);
        BLAS(dgesv, 8)(INT(n), INT(1), lu, INT(n), swaps, unused, INT(n), &info);
        around_lapack_T(call, n, 1, -1);
        for (i64 k = 0; k < n; k++) lu[n * n + k] = swaps[k] - 1;
        release(call, unused);
        return;
    }
    for (i64 k = 0; k < n; k++) {
        T *column = lu + k * n;
        i64 best = k, end = n;
        while (end > k + 1 && column[end - 1] == 0) end--;
        for (i64 i = k + 1; i < end; i++) best = fabs(column[i]) > fabs(column[best]) ? i : best;
        for (T *row = lu; best != k && row < lu + n * n; row += n) {
            T value = row[k];
            row[k] = row[best], row[best] = value;
        }
        lu[n * n + k] = best;
        for (i64 i = k + 1; i < end && column[k] != 0; i++) column[i] /= column[k];
        for (T *later = column + n; later < lu + n * n; later += n)
            if (later[k] != 0) take_multiple_T(end - k - 1, later + k + 1, later[k], column + k + 1);
    }
}

static void solve_T(Call *call, i64 count, i64 n, i64 columns, T *x, const T *a, const T *b, int transposed) {
    f64 *lu = allocate(call, 8.0 * n * (n + columns + 1)), *y = lu + n * n;
    int info = 0;
    around_lapack_T(call, n, columns, 1);
    for (; n && columns && count-- && !info; x += n * columns, a += n * n, b += n * columns) {
        for (i64 j = 0; j < n; j++) for (i64 i = 0; i < n; i++) lu[j * n + i] = a[transposed ? j * n + i : i * n + j];
        for (i64 i = 0; i < n; i++) for (i64 j = 0; j < columns; j++) y[j * n + i] = b[i * columns + j];
        BLAS(dgesv, 8)(INT(n), INT(columns), lu, INT(n), y + n * columns, y, INT(n), &info);
        for (i64 i = 0; i < n; i++) for (i64 j = 0; j < columns; j++) x[i * columns + j] = y[j * n + i];
        info |= !all_finite_T(x, n * columns, 1);
    }
    around_lapack_T(call, n, columns, -1);
    if (info) leave_to_numpy(call);
    release(call, lu);
}

static void lu_factor_T(Call *call, i64 count, i64 n, i64 columns, T *lu, i32 *swaps, const T *a, i64 rows) {
    T *turned = allocate(call, (f64)sizeof(T) * rows * n);
    int info;
    around_lapack_T(call, n, rows, 1);
    for (; n && rows && count--; lu += rows * n, a += rows * n) {
        turn_T(turned, rows, a, n, rows, n);
        TYPED(getrf, 6)(INT(rows), INT(n), turned, INT(rows), swaps, &info);
        turn_T(lu, n, turned, rows, n, rows);
        for (i64 k = least(rows, n); k--;) --*swaps++;
    }
    around_lapack_T(call, n, rows, -1);
    release(call, turned);
}

static void solve_banded_T(Call *call, i64 count, i64 n, i64 columns, T *x, const T *bands, const T *b, i64 below, i64 above) {
    i64 given = below + above + 1, height = below + given;
    T *lu = allocate(call, (f64)sizeof(T) * n * (height + columns + 1)), *y = lu + n * height;
    int info = 0;
    if (n > INT32_MAX) leave_to_numpy(call);
    around_lapack_T(call, height, columns, 1);
    for (; n && columns && count-- && !info; x += n * columns, bands += given * n, b += n * columns) {
        memset(lu, 0, n * height * sizeof(T));
        turn_T(lu + below, height, bands, n, given, n), turn_T(y, n, b, columns, n, columns);
        TYPED(gbsv, 10)(INT(n), INT(below), INT(above), INT(columns), lu, INT(height), y + n * columns, y, INT(n), &info);
        turn_T(x, columns, y, n, columns, n);
        info |= !all_finite_T(x, n * columns, 1);
    }
    around_lapack_T(call, height, columns, -1);
    if (info) leave_to_numpy(call);
    release(call, lu);
}

/* SciPy's usual driver, whose vectors have signs of their own. */
static void scipy_eigh_T(Call *call, i64 count, i64 n, i64 columns, T *w, T *v, const T *a, int upper) {
#define SYEVR(work, length, support, integers)                                                                   \
    TYPED(syevr, 21)("V", "A", upper ? "U" : "L", INT(n), turned, INT(n), &(T){0}, &(T){1}, INT(1), INT(n), &(T){0}, \
                     INT(0), w, turned + n * n, INT(n), support, work, INT(length), support + 2 * n, INT(integers), &info)
    if (!blas.dgemm || !n || !all_finite_T(a, count * n * n, 1)) leave_to_numpy(call);
    T *turned = allocate(call, (f64)sizeof(T) * n * (2 * n + 12)), wanted;
    int info, *support = (int *)(turned + 2 * n * n);
    SYEVR(&wanted, -1, support, -1); /* as SciPy does: with other blocks, rounding could flip a sign */
    T *work = allocate(call, sizeof(T) * wanted);
    around_lapack_T(call, n, n, 1);
    for (; n && count-- && !info; w += n, v += n * n, a += n * n) {
        turn_T(turned, n, a, n, n, n);
        SYEVR(work, wanted, support, 10 * n);
        turn_T(v, n, turned + n * n, n, n, n);
    }
    around_lapack_T(call, n, n, -1);
    if (info) leave_to_numpy(call);
    release(call, work), release(call, turned);
#undef SYEVR
}
