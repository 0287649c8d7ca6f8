/* The order of each line's items, by NumPy's own sorts. */

static const PyArray_ArrFuncs *sorts[B8];

static void find_sorts(void) {
    for (int i = 0; i < B8; i++) sorts[i] = PyDataType_GetArrFuncs(PyArray_DescrFromType(NUMPY_TYPES[i]));
}

/* Whole numbers that are in the same order as the items, with NaN last and no sign on 0. */
INLINE u64 key_f64(f64 x) {
    union { f64 value; i64 bits; } both = {x + 0.0};
    return x != x ? UINT64_MAX : both.bits ^ (both.bits >> 63 | INT64_MIN);
}
INLINE u64 key_f32(f32 x) { return key_f64(x); }
INLINE u64 key_i64(i64 x) { return (u64)x ^ (u64)INT64_MIN; }
INLINE u64 key_i32(i32 x) { return key_i64((i64)((u64)x << 32)); }

/* NumPy's stable sort is several times slower than its vector one. So an item's position replaces the low bits of its
   key, and keys that are then alike are sorted again by those bits. */
#define DEFINE_ARGSORT(T, type)                                                                              \
    static int argsort_##T(i64 count, i64 n, i64 columns, i64 *order, const T *x, int stable) {              \
        PyArray_SortFunc *sort = sorts[U64]->sort[NPY_QUICKSORT];                                            \
        PyArray_ArgSortFunc *argsort = sorts[type]->argsort[NPY_QUICKSORT];                                  \
        int bits = 64 - __builtin_clzll(n | 1), failed = bits > 32 || !sort || !argsort;                     \
        const u64 low = ((u64)1 << bits) - 1;                                                                \
        for (; n && count-- && !failed; order += n, x += n) {                                                \
            u64 *keys = (u64 *)order;                                                                        \
            for (i64 i = 0; i < n; i++) keys[i] = stable ? (key_##T(x[i]) & ~low) | i : i;                   \
            failed = stable ? sort(keys, n, NULL) : argsort((void *)x, (npy_intp *)order, n, NULL);          \
            for (i64 start = 0, end; stable && start < n; start = end) {                                     \
                for (end = start + 1; end < n && (keys[end] ^ keys[start]) <= low;) end++;                   \
                if (end - start > 1) {                                                                       \
                    int mixed = 0;                                                                           \
                    for (i64 i = start; i < end; i++) {                                                      \
                        keys[i] = (key_##T(x[keys[i] & low]) & low) << bits | (keys[i] & low);               \
                        mixed |= i > start && keys[i] < keys[i - 1];                                         \
                    }                                                                                        \
                    if (mixed) failed |= sort(keys + start, end - start, NULL);                              \
                }                                                                                            \
                for (i64 i = start; i < end; i++) keys[i] &= low;                                            \
            }                                                                                                \
        }                                                                                                    \
        return failed != 0;                                                                                  \
    }

DEFINE_ARGSORT(f64, F64)
DEFINE_ARGSORT(f32, F32)
DEFINE_ARGSORT(i64, I64)
DEFINE_ARGSORT(i32, I32)

/* The order into which LAPACK's n swaps put the rows, or the order that undoes it. */
static int row_order_i32(i64 count, i64 n, i64 columns, i64 *order, const i32 *swaps, int inverse, i64 rows) {
    for (; count--; order += rows, swaps += n) {
        for (i64 i = 0; i < rows; i++) order[i] = i;
        for (i64 done = 0; done < n; done++) {
            i64 i = inverse ? n - 1 - done : done, other = swaps[i];
            if (i >= rows || (u64)other >= (u64)rows) return 1;
            i64 kept = order[i];
            order[i] = order[other], order[other] = kept;
        }
    }
    return 0;
}
