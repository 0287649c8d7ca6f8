/* Stacks of small matrices of T, with one matrix in each lane. As in NumPy, the work is done in double precision. */

#define EACH_VECTOR for (i64 at = 0, lanes; (lanes = least(count - at, WIDTH_f64)) > 0; at += lanes)
#define READ(x, size, i) in_lanes_T((x) + at * (size) + (i), size, lanes)
#define WRITE(x, size, i, values) from_lanes_T((x) + at * (size) + (i), size, lanes, values)
#define SWAP_WHERE(mask, a, b) do { vf64 a_ = a; a = where_vf64(mask, b, a); b = where_vf64(mask, a_, b); } while (0)
#define FEW _Pragma("GCC unroll 4")

/* Gaussian elimination with row pivoting, of the matrices from `at` on. With no b, it gives the inverse.
   The pivots' product is the determinant. Returns whether all is finite. */
INLINE int eliminate_T(i64 at, i64 lanes, i64 n, i64 columns, T *x, vf64 *pivots, const T *a, const T *b, int transposed) {
    vf64 rows[n][n + columns], check = {0};
    for (i64 i = 0; i < n; i++) {
        FEW for (i64 j = 0; j < n; j++) rows[i][j] = READ(a, n * n, transposed ? j * n + i : i * n + j);
        FEW for (i64 j = 0; j < columns; j++) rows[i][n + j] = b ? READ(b, n * columns, i * columns + j) : splat_f64(i == j);
    }
    for (i64 k = 0; k < n; k++) {
        mf64 odd = {0};
        for (i64 i = k + 1; i < n; i++) {
            mf64 better = abs_vf64(rows[i][k]) > abs_vf64(rows[k][k]);
            if (lanes > 1 || better[0]) for (i64 j = k; j < n + columns; j++) SWAP_WHERE(better, rows[k][j], rows[i][j]);
            odd ^= better;
        }
        pivots[k] = where_vf64(odd, -rows[k][k], rows[k][k]);
        for (i64 j = k; j < n; j++) check += rows[k][j] * 0;
        for (i64 i = k + 1; i < n; i++) {
            vf64 factor = where_vf64(rows[k][k] != 0, rows[i][k] / rows[k][k], rows[i][k]);
            for (i64 j = k + 1; j < n + columns; j++) rows[i][j] -= factor * rows[k][j];
        }
    }
    for (i64 i = n - 1; i >= 0; i--) FEW for (i64 j = n; j < n + columns; j++) {
        vf64 rest = rows[i][j];
        for (i64 p = i + 1; p < n; p++) rest -= rows[i][p] * rows[p][j];
        WRITE(x, n * columns, i * columns + j - n, rows[i][j] = rest /= rows[i][i]);
        check += rest * 0;
    }
    return every_lane_vf64(check == 0);
}

ROUTINE(small_solve_T, T *x, const T *a, const T *b, int transposed) {
    vf64 pivots[n];
    EACH_VECTOR if (!eliminate_T(at, lanes, n, columns, x, pivots, a, b, transposed)) return 1;
    return 0;
}

ROUTINE(small_inverse_T, T *x, const T *a) { return small_solve_T(count, n, n, x, a, NULL, 0); }

ROUTINE(small_determinant_T, T *determinant, const T *a) {
    EACH_VECTOR {
        vf64 pivots[n], product = splat_f64(1);
        mf64 singular = {0}, normal = ~singular;
        if (!eliminate_T(at, lanes, n, 0, NULL, pivots, a, NULL, 0)) return 1;
        for (i64 k = 0; k < n; k++) {
            singular |= pivots[k] == 0, product *= pivots[k];
            normal &= (abs_vf64(product) >= LEAST_NORMAL_f64) & (abs_vf64(product) < (f64)INFINITY);
        }
        if (!every_lane_vf64(singular | normal)) return 1; /* later pivots may have brought it back into range */
        WRITE(determinant, 1, 0, keep_vf64(~singular, product));
    }
    return 0;
}

ROUTINE(small_slogdet_T, T *sign, T *logarithm, const T *a) {
    EACH_VECTOR {
        vf64 pivots[n], product = splat_f64(1), sum = {0};
        if (!eliminate_T(at, lanes, n, 0, NULL, pivots, a, NULL, 0)) return 1;
        for (i64 k = 0; k < n; k++) product *= sign_vf64(pivots[k]), sum += log_vf64(abs_vf64(pivots[k]));
        WRITE(sign, 1, 0, product + 0), WRITE(logarithm, 1, 0, sum);
    }
    return 0;
}

ROUTINE(small_cofactors_T, T *x, const T *a, const T *determinant) {
    int bad = small_solve_T(count, n, n, x, a, NULL, 1);
    for (; !bad && count--; x += n * n, determinant++) {
        bad = !isnormal(*determinant);
        for (i64 i = 0; i < n * n; i++) bad |= !isfinite(x[i] *= *determinant);
    }
    return bad;
}

ROUTINE(small_cholesky_T, T *factor, const T *a) {
    EACH_VECTOR {
        vf64 l[n][n];
        for (i64 i = 0; i < n; i++) for (i64 j = 0; j < n; j++) {
            vf64 rest = {0};
            if (j <= i) {
                rest = READ(a, n * n, i * n + j);
                for (i64 p = 0; p < j; p++) rest -= l[i][p] * l[j][p];
                if (i == j && !every_lane_vf64(rest > 0)) return 1;
                l[i][j] = rest = i == j ? sqrt_vf64(rest) : rest / l[j][j];
            }
            WRITE(factor, n * n, i * n + j, rest);
        }
    }
    return 0;
}

ROUTINE(small_cholesky_gradient_T, T *d_a, const T *factor, const T *given) {
    EACH_VECTOR {
        vf64 l[n][n], g[n][n];
        for (i64 i = 0; i < n; i++) for (i64 j = 0; j <= i; j++)
            l[i][j] = READ(factor, n * n, i * n + j), g[i][j] = READ(given, n * n, i * n + j);
        for (i64 j = n - 1; j >= 0; j--) {
            for (i64 i = j + 1; i < n; i++) {
                vf64 rest = g[i][j];
                for (i64 p = j + 1; p < n; p++) rest -= g[most(i, p)][least(i, p)] * l[p][j];
                g[i][j] = rest / l[j][j];
                g[j][j] -= g[i][j] * l[i][j];
            }
            g[j][j] /= l[j][j];
            if (!every_lane_vf64(g[j][j] * 0 == 0)) return 1;
        }
        for (i64 i = 0; i < n; i++) for (i64 j = 0; j < n; j++)
            WRITE(d_a, n * n, i * n + j, j < i ? g[i][j] : j == i ? g[i][i] / 2 : splat_f64(0));
    }
    return 0;
}

ROUTINE(small_solve_triangular_T, T *x, const T *a, const T *b, int transposed, int lower, int unit, int cotangent) {
    EACH_VECTOR {
        vf64 y[n][columns], check = {0};
        for (i64 done = 0; done < n; done++) {
            i64 i = lower ? done : n - 1 - done;
            vf64 pivot = unit ? splat_f64(1) : READ(a, n * n, i * n + i);
            if (any_vf64(pivot == 0)) return 1;
            FEW for (i64 j = 0; j < columns; j++) y[i][j] = READ(b, n * columns, i * columns + j);
            for (i64 p = lower ? 0 : i + 1; p < (lower ? i : n); p++) {
                vf64 factor = READ(a, n * n, transposed ? p * n + i : i * n + p);
                FEW for (i64 j = 0; j < columns; j++) y[i][j] -= factor * y[p][j];
            }
            FEW for (i64 j = 0; j < columns; j++) WRITE(x, n * columns, i * columns + j, y[i][j] /= pivot), check += y[i][j] * 0;
        }
        if (cotangent && !every_lane_vf64(check == 0)) return 1;
    }
    return 0;
}

/* By Jacobi's rotations, whose vectors do not have LAPACK's signs. */
ROUTINE(small_eigh_T, T *values, T *vectors, const T *given, int upper) {
    EACH_VECTOR {
        vf64 a[n][n], v[n][n], check = {0};
        for (i64 i = 0; i < n; i++) for (i64 j = 0; j <= i; j++) {
            a[i][j] = a[j][i] = READ(given, n * n, upper ? j * n + i : i * n + j);
            v[i][j] = v[j][i] = splat_f64(i == j), check += a[i][j] * (4.0 * n) * 0;
        }
        for (int sweeps = 0, turned = 1; turned; sweeps++) {
            if (sweeps == 40 || !every_lane_vf64(check == 0)) return 1;
            turned = 0;
            for (i64 p = 0; p < n; p++) for (i64 q = p + 1; q < n; q++) {
                vf64 link = a[p][q], gap = 0.5 * (a[q][q] - a[p][p]);
                mf64 turns = abs_vf64(link) > 0x1p-56 * (abs_vf64(a[p][p]) + abs_vf64(a[q][q]));
                a[p][q] = a[q][p] = splat_f64(0);
                if (!any_vf64(turns)) continue;
                vf64 t = keep_vf64(turns, link / (gap + copysign_vf64(hypot_vf64(gap, link), gap)));
                vf64 c = 1 / sqrt_vf64(1 + t * t), s = t * c;
                a[p][p] -= t * link, a[q][q] += t * link, turned = 1;
                FEW for (i64 k = 0; k < n; k++) {
                    vf64 x = a[k][p], y = a[k][q], first = v[k][p], second = v[k][q];
                    if (k != p && k != q) a[k][p] = a[p][k] = c * x - s * y, a[k][q] = a[q][k] = s * x + c * y;
                    v[k][p] = c * first - s * second, v[k][q] = s * first + c * second;
                }
            }
        }
        for (i64 p = 0; p < n; p++) {
            for (i64 q = p + 1; q < n; q++) {
                mf64 less = a[q][q] < a[p][p];
                SWAP_WHERE(less, a[p][p], a[q][q]);
                for (i64 k = 0; k < n; k++) SWAP_WHERE(less, v[k][p], v[k][q]);
            }
            WRITE(values, n, p, a[p][p]);
            for (i64 k = 0; k < n; k++) WRITE(vectors, n * n, k * n + p, v[k][p]);
        }
    }
    return 0;
}

/* Larger matrices, and lone ones, go one at a time through the matrix kernel. */
ROUTINE(matrix_exp_T, T *y, const T *a) {
    int failed = 0;
    if (n <= 4 || (n <= 16 && count > 1)) {
        vf64 work[6 * n * n];
        EACH_VECTOR {
            for (i64 i = 0; i < n * n; i++) work[i] = READ(a, n * n, i);
            if (exponential_vf64(n, work)) return 1;
            for (i64 i = 0; i < n * n; i++) WRITE(y, n * n, i, work[i]);
        }
        return 0;
    }
    f64 *work = __builtin_malloc(6 * n * n * sizeof *work);
    for (; work && count-- && !failed; y += n * n, a += n * n) {
        for (i64 i = 0; i < n * n; i++) work[i] = a[i];
        failed = exponential_f64(n, work);
        for (i64 i = 0; i < n * n; i++) y[i] = work[i];
    }
    __builtin_free(work);
    return failed || !work;
}

#undef READ
#undef WRITE
