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

ROUTINE(running_maximum_T, T *y, const T *x) {
    for (; count--; y += n, x += n) for (i64 i = 0; i < n; i++) y[i] = i ? maximum_T(y[i - 1], x[i]) : x[i];
    return 0;
}

ROUTINE(running_minimum_T, T *y, const T *x) {
    for (; count--; y += n, x += n) for (i64 i = 0; i < n; i++) y[i] = i ? minimum_T(y[i - 1], x[i]) : x[i];
    return 0;
}

ROUTINE(running_logaddexp_T, T *y, const T *x) {
    for (; count--; y += n, x += n) for (i64 i = 0; i < n; i++) y[i] = i ? logaddexp_T(y[i - 1], x[i]) : x[i];
    return 0;
}

/* y[i] = a[i] y[i - 1] + b[i], or its transpose. A zero silences an inf or NaN. */
ROUTINE(linear_recurrence_T, T *y, const T *a, const T *b, int reverse) {
    for (; count--; y += n, a += n, b += n) {
        f64 total = 0;
        for (i64 done = 0; done < n; done++) {
            i64 i = reverse ? n - 1 - done : done;
            f64 link = done ? a[i + reverse] : 0, term = link * total;
            if (RARELY(term != term)) term = absorb_both_f64(link, total);
            y[i] = total = term + b[i];
        }
    }
    return 0;
}

/* The first `length` powers of each x, from the 0th. Their number doubles with each product. */
ROUTINE(power_table_T, T *table, const T *x, i64 length) {
    for (; count--; table += length, x++) {
        f64 factor = *x;
        table[0] = 1;
        _Pragma("GCC unroll 4") for (i64 known = 1; known < length; known *= 2, factor *= factor) {
            i64 i = 0, wanted = least(known, length - known);
            for (; i + WIDTH_T <= wanted; i += WIDTH_T) store_T(table + known + i, WIDTH_T, load_T(table + i, WIDTH_T) * (T)factor);
            for (; i < wanted; i++) table[known + i] = table[i] * (T)factor;
        }
    }
    return 0;
}

ROUTINE(scatter_extreme_T, T *y, const T *x, const T *values, const i64 *slots, int largest) {
    memcpy(y, x, count * n * sizeof(T));
    for (; count--; y += n) for (i64 i = 0; i < columns; i++, values++) {
        i64 at = *slots++;
        if ((u64)at >= (u64)n) return 1;
        y[at] = largest ? maximum_T(y[at], *values) : minimum_T(y[at], *values);
    }
    return 0;
}

ROUTINE(mean_over_ties_T, T *means, const T *g, const T *ordered) {
    for (; count--; means += n, g += n, ordered += n) for (i64 start = 0, end; start < n; start = end) {
        f64 sum = g[start];
        for (end = start + 1; end < n && ordered[end] == ordered[start]; end++) sum += g[end];
        if (end == start + 1) means[start] = g[start];
        else for (i64 i = start; i < end; i++) means[i] = sum / (end - start);
    }
    return 0;
}

/* Whether an item that is sought goes after this one. NaN sorts last. */
INLINE int is_past_T(T x, T item, int right) { return x != x ? right || item == item : right ? item <= x : item < x; }

/* If the items are evenly spaced, a place is guessed and then checked. Else several searches go on side by side,
   with no branches, to hide the time that each load takes. */
ROUTINE(searchsorted_T, i64 *found, const T *sorted, const T *x, int right) {
    enum { SIDE_BY_SIDE = 8 };
    if (!n) return memset(found, 0, count * sizeof *found), 0;
    const f64 scale = (n - 1) / ((f64)sorted[n - 1] - sorted[0]);
    i64 i = 0;
    for (i64 misses = 0; n > 2 && i < count && misses <= 1 + i / 16; i++) {
        f64 place = (x[i] - sorted[0]) * scale + 1;
        i64 at = place > 0 ? place < n ? (i64)place : n : 0;
        if (RARELY((at && !is_past_T(x[i], sorted[at - 1], right)) || (at < n && is_past_T(x[i], sorted[at], right)))) {
            at = 0, misses++;
            for (i64 high = n; at < high;) {
                i64 middle = at + (high - at) / 2;
                if (is_past_T(x[i], sorted[middle], right)) at = middle + 1;
                else high = middle;
            }
        }
        found[i] = at;
    }
    for (; i < count; i += SIDE_BY_SIDE) {
        const int sought = count > 1 ? SIDE_BY_SIDE : 1;
        i64 low[SIDE_BY_SIDE] = {0};
        T value[SIDE_BY_SIDE] = {0};
        UNROLLED for (int l = 0; l < sought; l++) value[l] = x[least(i + l, count - 1)];
        for (i64 left = n, half; (half = left / 2); left -= half) {
            UNROLLED for (int l = 0; l < sought; l++)
                low[l] += half & -(i64)(right ? sorted[low[l] + half] <= value[l] : sorted[low[l] + half] < value[l]);
        }
        for (int l = 0; l < least(sought, count - i); l++) {
            i64 at = low[l] + is_past_T(value[l], sorted[low[l]], right);
            if (RARELY(value[l] != value[l])) for (at = n; at && !is_past_T(value[l], sorted[at - 1], right);) at--;
            found[i + l] = at;
        }
    }
    return 0;
}

/* The same element of several arrays that lie `apart`, one in each lane. Lanes that are not in use repeat the last. */
INLINE vf64 in_lanes_T(const T *x, i64 apart, i64 lanes) {
#define LANE_APART(l) x[least(l, lanes - 1) * apart]
    return (vf64){LANES_f64(LANE_APART)};
}
INLINE void from_lanes_T(T *x, i64 apart, i64 lanes, vf64 values) { EACH_LANE(f64) x[lane * apart] = values[lane]; }

/* `lfilter` with n taps and `delays` of feedback, in the transposed direct form. Each lane has one of the rows. */
ROUTINE(recursive_filter_T, T *y, const T *b, const T *feedback, const T *x, const T *zi, i64 delays, i64 rows, i64 length) {
    for (; count--; b += n, feedback += delays) for (i64 left = rows, lanes; (lanes = least(left, WIDTH_f64)); left -= lanes) {
        vf64 state[columns + 1];
        for (i64 k = 0; k <= columns; k++) state[k] = k < columns ? in_lanes_T(zi + k, columns, lanes) : splat_f64(-0.0);
        for (i64 i = 0; i < length; i++) {
            vf64 given = in_lanes_T(x + i, length, lanes), made = state[0] + (f64)b[0] * given;
            _Pragma("GCC unroll 8") for (i64 k = 0; k < columns; k++)
                state[k] = state[k + 1] + given * (k + 1 < n ? (f64)b[k + 1] : 0) - made * (k < delays ? (f64)feedback[k] : 0);
            from_lanes_T(y + i, length, lanes, made);
        }
        y += lanes * length, x += lanes * length, zi += lanes * columns;
    }
    return 0;
}

/* Of size n + 1, by elimination with row pivoting, as in LAPACK. */
ROUTINE(solve_tridiagonal_T, T *x, const T *below, const T *diagonal, const T *above, const T *b) {
    f64 (*upper)[3] = __builtin_malloc((n + 1) * sizeof *upper);
    int failed = !upper;
    memcpy(x, b, count * (n + 1) * columns * sizeof(T));
    for (; count-- && !failed; x += (n + 1) * columns, below += n, diagonal += n + 1, above += n) {
        f64 own[3] = {diagonal[0], above[0], 0};
        for (i64 i = 0; i < n; i++) {
            f64 next[3] = {below[i], diagonal[i + 1], i + 1 < n ? above[i + 1] : 0};
            int swaps = fabs(next[0]) > fabs(own[0]);
            const f64 *pivot = memcpy(upper[i], swaps ? next : own, sizeof own), *other = swaps ? own : next;
            f64 factor = other[0] / pivot[0];
            own[0] = other[1] - factor * pivot[1], own[1] = other[2] - factor * pivot[2];
            for (T *row = x + i * columns; row < x + (i + 1) * columns; row++) {
                T kept = row[swaps * columns];
                row[columns] = row[!swaps * columns] - factor * kept, *row = kept;
            }
        }
        upper[n][0] = own[0];
        for (i64 i = n; i >= 0; i--) for (T *row = x + i * columns; row < x + (i + 1) * columns; row++) {
            *row = (*row - (i < n ? upper[i][1] * row[columns] : 0) - (i + 1 < n ? upper[i][2] * row[2 * columns] : 0)) / upper[i][0];
            failed |= !isfinite(*row);
        }
    }
    __builtin_free(upper);
    return failed;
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
