/* What the runtime offers to generated functions. One that takes `call` may end the call, and then does not return. */

typedef struct Call Call;
enum { F64, F32, I64, I32, I16, I8, U64, U32, U16, U8, B8, C128, C64 };

typedef union { void *array; i64 size; } Word;
typedef struct { void *start; i64 bytes; } Span;
typedef const void *O64; /* a box: an array on a tape, which lies on the pile until the call ends */
typedef struct { char *next; i64 left, total; } Pile;
typedef struct { const void *start; i64 row, column; } Matrix; /* with its strides */

/* A loop of `size` in blocks of `step`. A task has `grain` blocks or more, and `sums_grain` if there are more than two.
   With `alternates`, neighbouring tasks add to the same elements, so the even ones run before the odd ones. */
typedef struct { i64 size, step, grain, sums_grain, most_tasks, alternates; f64 scratch_bytes; i64 sums_bytes; } Blocks;
/* An array that blocks add to. Each task adds to zeros of its own at `offset`, and those are summed in a fixed order. */
typedef struct { void *target; i64 offset, count; int item_bytes, adding; } Sum;
typedef int Block(const Word *given, i64 first, i64 last, char *scratch, char *sums);

/* One loop of a ufunc of NumPy or SciPy, which the runtime finds when it loads a function. */
typedef struct {
    const char *module, *name, *types;
    void (*loop)(char **arrays, const i64 *sizes, const i64 *strides, void *data);
    void *data;
} Ufunc;

/* Of a product. With UPPER, what lies below the diagonal may be left out. SYMMETRIC then copies it from above. */
enum { ADDING = 1, A_ABSORBS = 2, B_ABSORBS = 4, THREADED = 8, MAY_USE_BLAS = 16, NEGATED = 32, UPPER = 64, SYMMETRIC = 128 };

#define LINEAR_ALGEBRA(T)                                                                                         \
    void (*product_##T)(i64 m, i64 n, i64 k, int flags, Matrix c, Matrix a, Matrix b);                            \
    void (*cholesky_##T)(Call *, i64 count, i64 n, i64 columns, T *factor, const T *a);                           \
    void (*cholesky_gradient_##T)(Call *, i64 count, i64 n, i64 columns, T *d_a, const T *factor, const T *g);    \
    void (*solve_triangular_##T)(Call *, i64 count, i64 n, i64 columns, T *x, const T *a, const T *b,             \
                                 int transposed, int lower, int unit, int cotangent);                             \
    void (*solve_##T)(Call *, i64 count, i64 n, i64 columns, T *x, const T *a, const T *b, int transposed);    \
    void (*decompose_##T)(Call *, i64 count, i64 n, i64 columns, T *lu, const T *a);                              \
    void (*lu_factor_##T)(Call *, i64 count, i64 n, i64 columns, T *lu, i32 *swaps, const T *a, i64 rows);        \
    void (*solve_banded_##T)(Call *, i64 count, i64 n, i64 columns, T *x, const T *bands, const T *b,             \
                             i64 below, i64 above);                                                               \
    void (*scipy_eigh_##T)(Call *, i64 count, i64 n, i64 columns, T *w, T *v, const T *a, int upper);
#define SORTING(T) int (*argsort_##T)(i64 count, i64 n, i64 columns, i64 *order, const T *x, int stable);

typedef struct {
    i64 (*size)(Call *, int argument, int axis, i64 bound);
    const void *(*argument)(Call *, int position, int type, int ndim, const i64 *shape);
    const void *(*constant)(Call *, int position);
    void *(*result)(Call *, int position, int type, int ndim, const i64 *shape);
    void (*begin)(Call *, int most_threads); /* releases Python's lock */
    void (*leave_to_numpy)(Call *); /* the NumPy form starts again, and raises what NumPy raises */

    void *(*allocate)(Call *, f64 bytes);
    void (*free)(Call *, void *);
    void (*in_blocks)(Call *, Block *, const Word *given, Blocks, int sum_count, const Sum *);

    void (*hand_over)(Call *, const void *, int type, int ndim, const i64 *shape);
    void (*hand_size)(Call *, i64);
    void (*run_numpy)(Call *, int number);
    i64 (*take_size)(Call *);
    void (*take)(Call *, void *, int type, f64 bytes);
    void (*release_lock)(Call *);

    i64 (*keep)(Call *, i64 checkpoints, i64 step, int count, const Span *);
    i64 (*restore)(i64 checkpoints, int count, const Span *);
    i64 (*drop)(Call *, i64 checkpoints);
    i64 (*next_stop)(i64 start, i64 end, i64 slots, f64 ratio, i64 checkpoints);

    LINEAR_ALGEBRA(f64)
    LINEAR_ALGEBRA(f32)

    i64 (*poll_signals)(Call *); /* returns how much work may be done before the next */
    int (*has_room)(f64 bytes);
    void *(*enlarge)(Call *, void *, f64 used, f64 wanted);
    char *(*more_pile)(Call *, Pile *, i64 bytes);

    int (*eigh)(i64 count, i64 n, i64 columns, f64 *w, f64 *v, const f64 *a, int upper, int width);
    int (*svd)(i64 count, i64 n, i64 columns, f64 *u, f64 *s, f64 *vh, const f64 *a, i64 m, i64 left, i64 right, int width);
    int (*qr)(i64 count, i64 n, i64 columns, f64 *q, f64 *r, const f64 *a, i64 m, i64 kept, int width);
    int (*eig)(i64 count, i64 n, i64 columns, f64 *w, f64 *v, const f64 *a, int width);
    int (*slogdet)(i64 count, i64 n, i64 columns, f64 *sign, f64 *logarithm, const f64 *a, int width);
    int (*row_order_i32)(i64 count, i64 n, i64 columns, i64 *order, const i32 *swaps, int inverse, i64 rows);
    SORTING(f64) SORTING(f32) SORTING(i64) SORTING(i32)
} Runtime;

/* A frugal function is under a memory budget, so nothing that it frees is kept. */
typedef struct { void (*function)(Call *); const Runtime **runtime; int leaves, results, frugal; Ufunc **ufuncs; } Entry;

#ifdef GRADFUSE_IN_PARTS
#define SHARED __attribute__((weak))
#define ELSEWHERE extern inline __attribute__((gnu_inline, noinline))
#else
#define SHARED static
#endif
#define EXPORTED __attribute__((visibility("default")))
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 in_lines(f64 bytes) { return bytes < 0 ? 0 : bytes > 0x1p50 ? (i64)1 << 50 : ((i64)bytes + 63) / 64 * 64; }

INLINE int run_ufunc(const Ufunc *ufunc, char **arrays, const i64 *sizes, const i64 *strides) {
    if (sizes[0] > 0) ufunc->loop(arrays, sizes, strides, ufunc->data);
    return 0;
}

INLINE void *piled(const Runtime *gf, Call *call, Pile *pile, i64 bytes) {
    bytes = (bytes + 7) & -8;
    if (__builtin_expect(bytes >= pile->left, 0)) pile->next = gf->more_pile(call, pile, bytes);
    return pile->left -= bytes, (pile->next += bytes) - bytes;
}

#define GIVE_UP(reason) (gf->leave_to_numpy(call), __builtin_unreachable())
#define POLL(work) if (__builtin_expect((ticks -= (work)) < 0, 0)) ticks = gf->poll_signals(call)
#ifdef __SANITIZE_ADDRESS__ /* so that the sanitizer sees where each array ends */
#define PILED(bytes) ((void)pile, gf->allocate(call, bytes))
#define IN_ARENA(offset, bytes) gf->allocate(call, bytes)
#else
#define PILED(bytes) piled(gf, call, &pile, bytes)
#define IN_ARENA(offset, bytes) (void *)(arena + offset)
#endif
