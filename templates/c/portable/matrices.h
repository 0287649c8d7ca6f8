/* Linear algebra on `count` matrices of T with n columns. As in NumPy, the work is done in double precision, in `spare`.
   A routine returns nonzero for a matrix that it cannot take. */

/* With no b, it gives the inverse. */
ROUTINE(solve_T, T *x, const T *a, const T *b, int transposed, f64 *spare) {
    const i64 width = n + columns;
    for (i64 at = 0; at < count; at++, a += n * n, x += n * columns) {
        for (i64 i = 0; i < n; i++) {
            for (i64 j = 0; j < n; j++) spare[i * width + j] = a[transposed ? j * n + i : i * n + j];
            for (i64 j = 0; j < columns; j++) spare[i * width + n + j] = b ? b[(at * n + i) * columns + j] : (T)(i == j);
        }
        if (!eliminate(spare, n, n, width, NULL)) return 1;
        for (i64 i = n - 1; i >= 0; i--) {
            f64 *row = spare + i * width;
            for (i64 p = i + 1; p < n; p++) take_multiple_f64(columns, row + n, row[p], spare + p * width + n);
            for (i64 j = 0; j < columns; j++) x[i * columns + j] = (T)(row[n + j] /= row[i]);
            if (!all_finite(row + n, columns)) return 1;
        }
    }
    return 0;
}

ROUTINE(inverse_T, T *x, const T *a, f64 *spare) { return solve_T(count, n, n, x, a, NULL, 0, spare); }

ROUTINE(determinant_T, T *determinant, const T *a, f64 *spare) {
    for (; count--; a += n * n) {
        for (i64 i = 0; i < n * n; i++) spare[i] = a[i];
        f64 product = eliminate(spare, n, n, n, NULL);
        int exponent = 0; /* apart, since later pivots may bring the product back into range */
        for (i64 k = 0; k < n; k++) {
            int more = 0;
            product = frexp(product * spare[k * n + k], &more), exponent += more;
        }
        *determinant++ = (T)(ldexp(product, exponent) + 0.0);
    }
    return 0;
}

ROUTINE(slogdet_T, T *sign, T *logarithm, const T *a, f64 *spare) {
    for (; count--; a += n * n) {
        for (i64 i = 0; i < n * n; i++) spare[i] = a[i];
        f64 product = eliminate(spare, n, n, n, NULL), sum = 0;
        for (i64 k = 0; k < n; k++) product *= sign_f64(spare[k * n + k]), sum += log(fabs(spare[k * n + k]));
        *sign++ = (T)(product + 0.0), *logarithm++ = (T)sum;
    }
    return 0;
}

/* Where there is no inverse to scale, each is the determinant of a minor. */
ROUTINE(cofactors_T, T *x, const T *a, const T *determinant, f64 *spare) {
    for (; count--; x += n * n, a += n * n, determinant++) {
        const int is_regular = isnormal(*determinant) && !solve_T(1, n, n, x, a, NULL, 1, spare);
        for (i64 at = 0; at < n * n; at++) {
            i64 filled = 0;
            for (i64 i = 0; !is_regular && i < n * n; i++) if (i / n != at / n && i % n != at % n) spare[filled++] = a[i];
            f64 minor = is_regular ? 1 : eliminate(spare, n - 1, n - 1, n - 1, NULL) * ((at / n + at % n) % 2 ? -1 : 1);
            for (i64 i = 0; i < filled; i += n) minor *= spare[i];
            x[at] = is_regular ? x[at] * *determinant : (T)minor;
        }
    }
    return 0;
}

ROUTINE(cholesky_T, T *factor, const T *a, f64 *spare) {
    for (; count--; a += n * n) for (i64 i = 0; i < n; i++) for (i64 j = 0; j < n; j++) {
        const f64 rest = j > i ? 0 : a[i * n + j] - dot(spare + i * n, spare + j * n, j);
        if (i == j && !(rest > 0)) return 1;
        *factor++ = (T)(spare[i * n + j] = j > i ? 0 : i == j ? sqrt(rest) : rest / spare[j * n + j]);
    }
    return 0;
}

/* The factorisation's steps in reverse */
ROUTINE(cholesky_gradient_T, T *d_a, const T *factor, const T *given, f64 *spare) {
    for (; count--; d_a += n * n, factor += n * n, given += n * n) {
        for (i64 i = 0; i < n * n; i++) spare[i] = given[i], d_a[i] = 0;
        for (i64 i = n - 1; i >= 0; i--) for (i64 j = i; j >= 0; j--) {
            const f64 d_rest = spare[i * n + j] / factor[j * n + j] / (i == j ? 2 : 1);
            if (!isfinite(d_rest)) return 1;
            if (i != j) spare[j * n + j] -= d_rest * factor[i * n + j];
            for (i64 p = 0; p < j; p++) spare[i * n + p] -= d_rest * factor[j * n + p], spare[j * n + p] -= d_rest * factor[i * n + p];
            d_a[i * n + j] = (T)d_rest;
        }
    }
    return 0;
}

ROUTINE(solve_triangular_T, T *x, const T *a, const T *b, int transposed, int lower, int unit, int cotangent, f64 *spare) {
    for (; count--; x += n * columns, a += n * n, b += n * columns) for (i64 done = 0; done < n; done++) {
        const i64 i = lower ? done : n - 1 - done;
        f64 *row = spare + i * columns, pivot = unit ? 1 : a[i * n + i];
        for (i64 j = 0; j < columns; j++) row[j] = b[i * columns + j];
        for (i64 p = lower ? 0 : i + 1; p < (lower ? i : n); p++)
            take_multiple_f64(columns, row, a[transposed ? p * n + i : i * n + p], spare + p * columns);
        for (i64 j = 0; j < columns; j++) x[i * columns + j] = (T)(row[j] /= pivot);
        if (pivot == 0 || (cotangent && !all_finite(row, columns))) return 1;
    }
    return 0;
}

ROUTINE(lu_factor_T, T *lu, i32 *swaps, const T *a, i64 rows, f64 *spare) {
    for (; count--; swaps += least(rows, n)) {
        for (i64 i = 0; i < rows * n; i++) spare[i] = *a++;
        eliminate(spare, rows, n, n, swaps);
        for (i64 i = 0; i < rows * n; i++) *lu++ = (T)spare[i];
    }
    return 0;
}

/* The factors of one matrix that is given by columns, by columns, and then a row of the swaps */
ROUTINE(decompose_T, T *lu, const T *a, f64 *spare) {
    i32 *swaps = (i32 *)(void *)(spare + n * n);
    for (i64 i = 0; i < n * n; i++) spare[i] = a[i % n * n + i / n];
    eliminate(spare, n, n, n, swaps);
    for (i64 i = 0; i < n * n + n; i++) lu[i] = i < n * n ? (T)spare[i % n * n + i / n] : (T)swaps[i - n * n];
    return 0;
}

ROUTINE(solve_banded_T, T *x, const T *bands, const T *b, i64 below, i64 above, f64 *spare) {
    const i64 width = 2 * below + above + 1;
    for (f64 *y = spare + n * width; count--; bands += (below + above + 1) * n) {
        for (i64 i = 0; i < n; i++) for (i64 k = 0, j = i - below; k < width; k++, j++)
            spare[i * width + k] = j >= 0 && j < n && j <= i + above ? bands[(above + i - j) * n + j] : 0;
        for (i64 i = 0; i < n * columns; i++) y[i] = *b++;
        if (solve_in_band(spare, n, below, above, y, columns)) return 1;
        for (i64 i = 0; i < n * columns; i++) *x++ = (T)y[i];
    }
    return 0;
}

/* Of size n + 1 */
ROUTINE(solve_tridiagonal_T, T *x, const T *below, const T *diagonal, const T *above, const T *b, f64 *spare) {
    for (f64 *y = spare + 4 * (n + 1); count--;) {
        for (i64 i = 0; i <= n; i++)
            spare[4 * i] = i ? *below++ : 0, spare[4 * i + 1] = *diagonal++, spare[4 * i + 2] = i < n ? *above++ : 0, spare[4 * i + 3] = 0;
        for (i64 i = 0; i < (n + 1) * columns; i++) y[i] = *b++;
        if (solve_in_band(spare, n + 1, 1, 1, y, columns)) return 1;
        for (i64 i = 0; i < (n + 1) * columns; i++) *x++ = (T)y[i];
    }
    return 0;
}

/* By Jacobi's rotations. A vector's sign may differ from LAPACK's. */
ROUTINE(eigh_T, T *values, T *vectors, const T *given, int upper, f64 *spare) {
    for (f64 *a = spare, *v = a + n * n; count--; values += n, vectors += n * n, given += n * n) {
        for (i64 i = 0; i < n; i++) for (i64 j = 0; j < n; j++)
            a[i * n + j] = given[(i < j) == (upper != 0) ? i * n + j : j * n + i], v[i * n + j] = i == j;
        for (int sweeps = 0, turned = 1; turned; sweeps++) {
            if (sweeps == 60 || !all_finite(a, n * n)) return 1;
            turned = 0;
            for (i64 p = 0; p < n; p++) for (i64 q = p + 1; q < n; q++) {
                const f64 link = a[p * n + q], first = a[p * n + p], second = a[q * n + q], gap = (second - first) / 2;
                if (fabs(link) > 1e-17 * (fabs(first) + fabs(second))) {
                    const f64 t = link / (gap + copysign(hypot(gap, link), gap)), cosine = 1 / sqrt(1 + t * t);
                    rotate(a + p * n, a + q * n, n, 1, cosine, t * cosine), rotate(a + p, a + q, n, n, cosine, t * cosine);
                    rotate(v + p * n, v + q * n, n, 1, cosine, t * cosine);
                    a[p * n + p] = first - t * link, a[q * n + q] = second + t * link, turned = 1;
                }
                a[p * n + q] = a[q * n + p] = 0;
            }
        }
        for (i64 p = 0; p < n; p++) {
            i64 best = p;
            for (i64 q = p + 1; q < n; q++) best = a[q * n + q] < a[best * n + best] ? q : best;
            swap_items(a + p * n + p, a + best * n + best, 1), swap_items(v + p * n, v + best * n, n);
            values[p] = (T)a[p * n + p];
            for (i64 i = 0; i < n; i++) vectors[i * n + p] = (T)v[p * n + i];
        }
    }
    return 0;
}

/* Of m rows, by rotating the k long sides until they are orthogonal. A pair of vectors may have the opposite signs to
   LAPACK's. `left` columns of u and `right` rows of vh are wanted. */
ROUTINE(svd_T, T *u, T *s, T *vh, const T *a, i64 m, i64 left, i64 right, f64 *spare) {
    const i64 k = least(m, n), length = most(m, n), wanted = m >= n ? left : right;
    for (f64 *w = spare, *v = w + wanted * length, *sizes = v + k * k; count--; a += m * n) {
        f64 scale = 0;
        for (i64 i = 0; i < m * n; i++) scale = fmax(scale, fabs(a[i]));
        for (i64 i = 0; i < m * n; i++) w[m >= n ? i % n * m + i / n : i] = a[i] / (scale ? scale : 1);
        for (i64 i = 0; i < k * k; i++) v[i] = i % (k + 1) == 0;
        for (int sweeps = 0, turned = 1; turned; sweeps++) {
            if (sweeps == 60 || !all_finite(w, m * n)) return 1;
            turned = 0;
            for (i64 p = 0; p < k; p++) for (i64 q = p + 1; q < k; q++) {
                f64 *x = w + p * length, *y = w + q * length, first = dot(x, x, length), second = dot(y, y, length);
                const f64 link = dot(x, y, length), gap = (second - first) / 2;
                if (fabs(link) <= 4e-16 * sqrt((f64)length * first * second) || fmin(first, second) < 1e-100) continue;
                const f64 t = link / (gap + copysign(hypot(gap, link), gap)), cosine = 1 / sqrt(1 + t * t);
                rotate(x, y, length, 1, cosine, t * cosine), rotate(v + p * k, v + q * k, k, 1, cosine, t * cosine);
                turned = 1;
            }
        }
        for (i64 p = 0; p < k; p++) sizes[p] = sqrt(dot(w + p * length, w + p * length, length));
        for (i64 p = 0; p < k; p++) {
            i64 best = p;
            for (i64 q = p + 1; q < k; q++) best = sizes[q] > sizes[best] ? q : best;
            swap_items(sizes + p, sizes + best, 1), swap_items(v + p * k, v + best * k, k);
            swap_items(w + p * length, w + best * length, length);
            *s++ = (T)(sizes[p] * scale);
            if (sizes[p] < 1e-49) extend_basis(w, p, length);
            else for (i64 j = 0; j < length; j++) w[p * length + j] /= sizes[p];
        }
        for (i64 p = k; p < wanted; p++) extend_basis(w, p, length);
        for (i64 i = 0; i < m * left; i++) *u++ = (T)(m >= n ? w : v)[i % left * m + i / left];
        for (i64 i = 0; i < right * n; i++) *vh++ = (T)(m >= n ? v : w)[i];
    }
    return 0;
}

/* Of m rows, by Householder's reflections with LAPACK's signs. q gets `kept` columns. */
ROUTINE(qr_T, T *q, T *r, const T *a, i64 m, i64 kept, f64 *spare) {
    const i64 k = least(m, n);
    for (f64 *scales = spare + m * n, *y = scales + k; count--; q += m * kept, r += kept * n, a += m * n) {
        for (i64 i = 0; i < m * n; i++) spare[i % n * m + i / n] = a[i];
        for (i64 p = 0; p < k; p++) {
            f64 *v = spare + p * m + p, below = 0;
            for (i64 i = 1; i < m - p; i++) below = hypot(below, v[i]);
            const f64 corner = below == 0 ? v[0] : -copysign(hypot(v[0], below), v[0]);
            scales[p] = below == 0 ? 0 : (corner - v[0]) / corner;
            for (i64 i = 1; i < m - p && below != 0; i++) v[i] /= v[0] - corner;
            v[0] = 1;
            for (i64 j = 1; j < n - p; j++) take_multiple_f64(m - p, v + j * m, scales[p] * dot(v, v + j * m, m - p), v);
            for (i64 j = 0; j < n; j++) r[p * n + j] = (T)(j < p ? 0 : j == p ? corner : spare[j * m + p]);
        }
        for (i64 i = k * n; i < kept * n; i++) r[i] = 0;
        for (i64 j = 0; j < kept; j++) {
            for (i64 i = 0; i < m; i++) y[i] = i == j;
            for (i64 p = k - 1; p >= 0; p--)
                take_multiple_f64(m - p, y + p, scales[p] * dot(spare + p * m + p, y + p, m - p), spare + p * m + p);
            for (i64 i = 0; i < m; i++) q[i * kept + j] = (T)y[i];
        }
    }
    return 0;
}

ROUTINE(matrix_exp_T, T *y, const T *a, f64 *spare) {
    while (count--) {
        for (i64 i = 0; i < n * n; i++) spare[i] = *a++;
        if (exponential_f64(n, spare)) return 1;
        for (i64 i = 0; i < n * n; i++) *y++ = (T)spare[i];
    }
    return 0;
}
