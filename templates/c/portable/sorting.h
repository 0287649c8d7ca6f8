/* By merging, which is stable. NaN sorts last. */
ROUTINE(argsort_T, i64 *order, const T *x, int stable, f64 *spare) {
    i64 *merged = (i64 *)(void *)spare;
    for (; count--; order += n, x += n) {
        for (i64 i = 0; i < n; i++) order[i] = i;
        for (i64 run = 1; run < n; run *= 2) {
            for (i64 k = 0; k < n;) {
                const i64 middle = least(k + run, n), end = least(middle + run, n);
                for (i64 i = k, j = middle; k < end; k++) {
                    int second = j < end && (i == middle || (!(x[order[i]] <= x[order[j]]) && !isnan((f64)x[order[j]])));
                    merged[k] = order[second ? j++ : i++];
                }
            }
            memcpy(order, merged, (size_t)n * sizeof *order);
        }
    }
    return 0;
}
