/* Routines that are short enough to call in each step of a loop, for `count` lines or matrices of T, of size n.
   They return nonzero to leave the call to NumPy, which raises or mends what went wrong. */

#define ROUTINE(name, ...) INLINE int name(i64 count, i64 n, i64 columns, __VA_ARGS__)

ROUTINE(cumsum_T, T *sums, const T *x) {
    for (; count--; sums += n, x += n) {
        T sum = -0.0;
        for (i64 i = 0; i < n; i++) sums[i] = sum += x[i];
    }
    return 0;
}

ROUTINE(cumprod_T, T *products, const T *x) {
    for (; count--; products += n, x += n) {
        T product = 1;
        for (i64 i = 0; i < n; i++) products[i] = product *= x[i];
    }
    return 0;
}

/* The first of equal extremes, or the first NaN. */
ROUTINE(extreme_T, i64 *found, const T *x, T sign) {
    for (; n && count--; x += n) {
        i64 best = 0;
        T value = sign * x[0];
        for (i64 i = 1; i < n; i++) {
            int better = (value == value) & !(sign * x[i] <= value);
            best = better ? i : best, value = better ? sign * x[i] : value;
        }
        *found++ = best;
    }
    return !n;
}
ROUTINE(argmax_T, i64 *found, const T *x) { return extreme_T(count, n, columns, found, x, 1); }
ROUTINE(argmin_T, i64 *found, const T *x) { return extreme_T(count, n, columns, found, x, -1); }

/* NaN sorts last. */
ROUTINE(searchsorted_T, i64 *found, const T *sorted, const T *x, int right) {
    for (i64 i = 0; i < count; i++) {
        i64 low = 0;
        for (i64 high = n; low < high;) {
            i64 middle = low + (high - low) / 2;
            T a = right ? x[i] : sorted[middle], b = right ? sorted[middle] : x[i];
            int onward = ((a < b) | ((b != b) & (a == a))) != right;
            low = onward ? middle + 1 : low, high = onward ? high : middle;
        }
        found[i] = low;
    }
    return 0;
}

/* A matrix of `count` rows and n columns in the CSR format, or its transpose, times a dense one. */
ROUTINE(sparse_product_T, T *y, const T *data, const i32 *indices, const i32 *starts, const T *x, int transposed) {
    if (transposed) memset(y, 0, n * columns * sizeof(T));
    for (i64 i = 0; i < count; i++) {
        if (!transposed && columns == 1) {
            T sum = 0;
            for (i64 p = starts[i]; p < starts[i + 1]; p++) sum += data[p] * x[indices[p]];
            y[i] = sum;
            continue;
        }
        if (!transposed) memset(y + i * columns, 0, columns * sizeof(T));
        for (i64 p = starts[i]; p < starts[i + 1]; p++) {
            T *to = y + (transposed ? indices[p] : i) * columns;
            const T *from = x + (transposed ? i : indices[p]) * columns;
            for (i64 j = 0; j < columns; j++) to[j] += data[p] * from[j];
        }
    }
    return 0;
}

/* Gaussian elimination with row pivoting, in double precision as in NumPy. With no b, it gives the inverse.
   The pivots' product is the determinant. Returns whether all is finite. */
INLINE int eliminate_T(i64 n, i64 columns, T *x, f64 *pivots, const T *a, const T *b, int transposed) {
    f64 rows[n][n + columns], check = 0;
    for (i64 i = 0; i < n; i++) {
        for (i64 j = 0; j < n; j++) rows[i][j] = a[transposed ? j * n + i : i * n + j];
        for (i64 j = 0; j < columns; j++) rows[i][n + j] = b ? b[i * columns + j] : i == j;
    }
    for (i64 k = 0; k < n; k++) {
        i64 best = k;
        for (i64 i = k + 1; i < n; i++) best = fabs(rows[i][k]) > fabs(rows[best][k]) ? i : best;
        for (i64 j = k; best != k && j < n + columns; j++) {
            f64 other = rows[k][j];
            rows[k][j] = rows[best][j], rows[best][j] = other;
        }
        pivots[k] = best == k ? rows[k][k] : -rows[k][k];
        for (i64 j = k; j < n; j++) check += rows[k][j] * 0;
        for (i64 i = k + 1; i < n; i++) {
            f64 factor = rows[k][k] != 0 ? rows[i][k] / rows[k][k] : rows[i][k];
            for (i64 j = k + 1; j < n + columns; j++) rows[i][j] -= factor * rows[k][j];
        }
    }
    for (i64 i = n - 1; i >= 0; i--) for (i64 j = n; j < n + columns; j++) {
        for (i64 p = i + 1; p < n; p++) rows[i][j] -= rows[i][p] * rows[p][j];
        check += (x[i * columns + j - n] = rows[i][j] /= rows[i][i]) * 0;
    }
    return check == 0;
}

ROUTINE(small_solve_T, T *x, const T *a, const T *b, int transposed) {
    f64 pivots[n];
    for (i64 i = 0; i < count; i++)
        if (!eliminate_T(n, columns, x + i * n * columns, pivots, a + i * n * n, b ? b + i * n * columns : b, transposed))
            return 1;
    return 0;
}

ROUTINE(small_inverse_T, T *x, const T *a) { return small_solve_T(count, n, n, x, a, NULL, 0); }

ROUTINE(small_determinant_T, T *determinant, const T *a) {
    f64 pivots[n];
    for (i64 i = 0; i < count; i++) {
        if (!eliminate_T(n, 0, NULL, pivots, a + i * n * n, NULL, 0)) return 1;
        f64 product = 1;
        for (i64 k = 0; k < n && product != 0; k++) {
            product *= pivots[k];
            if (pivots[k] != 0 && !isnormal(product)) return 1; /* later pivots may bring it back into range */
        }
        determinant[i] = product + 0;
    }
    return 0;
}

ROUTINE(small_slogdet_T, T *sign, T *logarithm, const T *a) {
    f64 pivots[n];
    for (i64 i = 0; i < count; i++) {
        if (!eliminate_T(n, 0, NULL, pivots, a + i * n * n, NULL, 0)) return 1;
        f64 product = 1, sum = 0;
        for (i64 k = 0; k < n; k++) product *= sign_f64(pivots[k]), sum += log(fabs(pivots[k]));
        sign[i] = product + 0, logarithm[i] = sum;
    }
    return 0;
}

ROUTINE(small_cofactors_T, T *x, const T *a, const T *determinant) {
    int bad = small_solve_T(count, n, n, x, a, NULL, 1);
    for (i64 i = 0; !bad && i < count * n * n; i++)
        bad = !isnormal(determinant[i / (n * n)]) || !isfinite(x[i] *= determinant[i / (n * n)]);
    return bad;
}

/* Solves with the factors from `decompose`, whose last row holds the swaps. */
ROUTINE(substitute_T, T *x, const T *factors, const T *b) {
    memcpy(x, b, count * n * sizeof(T));
    for (; count--; x += n) {
        for (i64 k = 0; k < n; k++) {
            i64 other = (i64)factors[n * n + k];
            T value = x[other];
            x[other] = x[k], x[k] = value;
        }
        for (i64 k = 0; k < n; k++) take_multiple_T(n - k - 1, x + k + 1, x[k], factors + k * n + k + 1);
        for (i64 k = n; k--;) take_multiple_T(k, x, x[k] /= factors[k * n + k], factors + k * n);
    }
    return 0;
}

/* LU factors of a band of `count` columns, each with its diagonal two thirds of the way down, and its swap last. */
ROUTINE(band_decompose_T, T *lu, const T *a) {
    i64 reach = n / 3, last = 0;
    for (i64 k = 0; k < count; k++) memcpy(lu + k * (n + 1), a + k * n, n * sizeof(T));
    for (i64 k = 0; k < count; k++) {
        T *pivot = lu + k * (n + 1) + 2 * reach;
        i64 below = least(reach, count - 1 - k), best = 0;
        for (i64 i = 1; i <= below; i++) best = fabs(pivot[i]) > fabs(pivot[best]) ? i : best;
        pivot[reach + 1] = k + best, last = most(last, least(k + reach + best, count - 1));
        for (i64 j = 0; best && j <= last - k; j++) {
            T value = pivot[j * n];
            pivot[j * n] = pivot[j * n + best], pivot[j * n + best] = value;
        }
        for (i64 i = 1; i <= below && *pivot != 0; i++) pivot[i] /= *pivot;
        for (i64 j = 1; j <= last - k; j++) take_multiple_T(below, pivot + j * n + 1, pivot[j * n], pivot + 1);
    }
    return 0;
}

ROUTINE(band_substitute_T, T *x, const T *factors, const T *b) {
    i64 reach = n / 3;
    memcpy(x, b, count * columns * sizeof(T));
    for (; count--; x += columns) {
        for (i64 k = 0; k < columns; k++) {
            i64 other = (i64)factors[k * n + n - 1];
            T value = x[other];
            x[other] = x[k], x[k] = value;
            take_multiple_T(least(reach, columns - 1 - k), x + k + 1, value, factors + k * n + 2 * reach + 1);
        }
        for (i64 k = columns; k--;) {
            const T *pivot = factors + k * n + 2 * reach;
            i64 above = least(2 * reach, k);
            take_multiple_T(above, x + k - above, x[k] /= *pivot, pivot - above);
        }
    }
    return 0;
}

#undef ROUTINE
