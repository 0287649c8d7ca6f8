/* Matrix products of T, a tile of rows by vectors at a time. Each element sums its terms in one fixed order. */

#define W WIDTH_T
#define TILE_ROWS 6
#if VECTOR_BYTES == 64 || defined(__aarch64__) /* 32 registers */
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
#define PANEL (TILE_VECTORS * W) /* columns */
#define PANEL_DEPTH 256
#define BLAS_SIDE (VECTOR_BYTES == 64 ? 1024 : 192) /* with a shorter side, BLAS spends too long on copies */

static __attribute__((noinline)) void finish_tile_T(int rows, int columns, int flags, T *c, i64 c_row, const T *tile) {
    for (int i = 0; i < rows; i++) for (int j = 0; j < columns; j++)
        c[i * c_row + j] = flags & ADDING ? c[i * c_row + j] + tile[i * PANEL + j] : tile[i * PANEL + j];
}

/* A tile in which a 0 met an inf or NaN. */
static __attribute__((noinline)) void careful_tile_T(
    int rows, int columns, i64 k, int flags, T *c, i64 c_row, const T *a, i64 a_row, i64 a_column,
    const T *b, i64 b_row
) {
    for (int i = 0; i < rows; i++) for (int j = 0; j < columns; j++) {
        T sum = 0;
        for (i64 p = 0; p < k && sum == sum; p++) {
            T x = a[i * a_row + p * a_column], y = b[p * b_row + j];
            if (!(flags & A_ABSORBS && x == 0) && !(flags & B_ABSORBS && y == 0)) sum += x * y;
        }
        c[i * c_row + j] = flags & ADDING ? c[i * c_row + j] + sum : sum;
    }
}

/* `b` has whole vectors in each row, and `c` has `columns`. */
INLINE void tile_T(
    const int rows, const int vectors, int columns, i64 k, int flags, T *c, i64 c_row,
    const T *a, i64 a_row, i64 a_column, const T *b, i64 b_row
) {
    vT sums[TILE_ROWS][TILE_VECTORS] = {{{0}}};
    const T *upper = a, *lower = rows > 3 ? a + 3 * a_row : a, *right = b;
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j += 64 / VECTOR_BYTES)
        __builtin_prefetch(c + i * c_row + j * W, 1);
    _Pragma("GCC unroll 2") for (i64 p = k; p > 0; p--, upper += a_column, lower += a_column, right += b_row) {
        vT y[TILE_VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) y[j] = load_T(right + j * W, W);
        UNROLLED for (int i = 0; i < rows; i++) {
            vT x = splat_T((i < 3 ? upper : lower)[i % 3 * a_row]);
            UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = fma_vT(x, y[j], sums[i][j]);
        }
    }
    if (flags & (A_ABSORBS | B_ABSORBS)) {
        vT total[2] = {{0}};
        UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) total[i % 2] += sums[i][j];
        if (any_vT((total[0] != total[0]) | (total[1] != total[1])))
            return careful_tile_T(rows, columns, k, flags, c, c_row, a, a_row, a_column, b, b_row);
    }
    if (flags & NEGATED) UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = -sums[i][j];
#define FINISH(last)                                                                             \
    UNROLLED for (int i = 0; i < rows; i++, c += c_row) UNROLLED for (int j = 0; j < vectors; j++) { \
        int lanes = j == vectors - 1 ? last : W;                                                 \
        store_T(c + j * W, lanes, flags & ADDING ? sums[i][j] + load_T(c + j * W, lanes) : sums[i][j]); \
    }
    if (columns == vectors * W) FINISH(W)
    else if (VECTOR_BYTES == 64) FINISH(columns % W)
    else {
        T spare[TILE_ROWS][PANEL];
        UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) store_T(spare[i] + j * W, W, sums[i][j]);
        finish_tile_T(rows, columns, flags, c, c_row, *spare);
    }
#undef FINISH
}

/* Some rows of one panel of columns. */
static __attribute__((noinline)) void tiles_T(
    i64 m, int columns, i64 k, int flags, T *c, i64 c_row, const T *a, i64 a_row, i64 a_column, const T *b, i64 b_row
) {
#define TILE(rows, vectors) tile_T(rows, least(vectors, TILE_VECTORS), columns, k, flags, c, c_row, a, a_row, a_column, b, b_row)
#define TILES(vectors)                                                                                 \
    for (int rows; m > 0; m -= rows, c += rows * c_row, a += rows * a_row) {                           \
        rows = m >= 6 && m != 8 && m != 9 ? 6 : m >= 4 ? 4 : 1;                                        \
        rows == 6 ? TILE(6, vectors) : rows == 4 ? TILE(4, vectors) : TILE(1, vectors);                \
    }
    if (columns <= W) TILES(1)
    else if (columns <= 2 * W || TILE_VECTORS == 2) TILES(2)
    else if (columns <= 3 * W) TILES(3)
    else TILES(4)
#undef TILE
#undef TILES
}

/* Transposes W by W elements: each round swaps the off-diagonal blocks of half the size. */
INLINE void transpose_T(T *to, i64 to_stride, const T *from, i64 stride) {
    vT x[W];
    UNROLLED for (int i = 0; i < W; i++) x[i] = load_T(from + i * stride, W);
#define LANE_LOW(l) (l & GAP ? W + (l & ~GAP) : l) % (2 * W)
#define LANE_HIGH(l) (l & GAP ? W + l : l | GAP) % (2 * W)
#define SWAP_BLOCKS(gap)                                                                                     \
    UNROLLED for (int i = 0; i + gap < W; i++) if (!(i & gap)) {                                             \
        enum { GAP = gap };                                                                                  \
        vT first = x[i], second = x[(i + gap) % W];                                                          \
        x[i] = SHUFFLED(T, first, second, LANE_LOW), x[(i + gap) % W] = SHUFFLED(T, first, second, LANE_HIGH); \
    }
    SWAP_BLOCKS(1) SWAP_BLOCKS(2) SWAP_BLOCKS(4) SWAP_BLOCKS(8)
#undef SWAP_BLOCKS
    UNROLLED for (int i = 0; i < W; i++) store_T(to + i * to_stride, W, x[i]);
}

/* to = from.T */
static void turn_T(T *to, i64 to_stride, const T *from, i64 stride, i64 rows, i64 columns) {
    for (i64 top = 0; top < rows; top += W) for (i64 left = 0; left < columns; left += W) {
        if (top + W <= rows && left + W <= columns) transpose_T(to + left * to_stride + top, to_stride, from + top * stride + left, stride);
        else for (i64 i = top; i < least(top + W, rows); i++)
            for (i64 j = left; j < least(left + W, columns); j++) to[j * to_stride + i] = from[i * stride + j];
    }
}

/* Copies what is above the diagonal to below it. */
static void mirror_T(T *x, i64 n, i64 stride) {
    for (i64 top = 0, end; top < n; top = end) {
        end = least(top + W, n);
        for (i64 i = top; i < end; i++) for (i64 j = i + 1; j < end; j++) x[j * stride + i] = x[i * stride + j];
        if (end < n) turn_T(x + end * stride + top, stride, x + top * stride + end, stride, end - top, n - end);
    }
}

/* Copies up to a panel's worth of columns into consecutive rows, padded with zeros. */
static void pack_T(T *panel, i64 k, int columns, const T *b, i64 row, i64 column) {
    for (i64 p = 0; column == 1 && p < k; p++) UNROLLED for (int j = 0; j < PANEL; j += W) if (j < columns) {
        __builtin_prefetch(b + (p + 16) * row + j);
        store_T(panel + p * PANEL + j, W, load_T(b + p * row + j, least(columns - j, W)));
    }
    for (int j = 0; column != 1 && j < columns; j += W) {
        int lanes = least(columns - j, W);
        i64 p = 0;
        if (row == 1 && lanes == W) for (; p + W <= k; p += W) transpose_T(panel + p * PANEL + j, PANEL, b + p + j * column, column);
        for (; p < k; p++) {
            store_T(panel + p * PANEL + j, W, splat_T(0));
            for (int lane = 0; lane < lanes; lane++) panel[p * PANEL + j + lane] = b[p * row + (j + lane) * column];
        }
    }
}

static void own_product_T(i64 m, i64 n, i64 k, int flags, Matrix c, Matrix a, Matrix b) {
    _Alignas(64) T panel[PANEL_DEPTH * PANEL];
    i64 pieces = most((k + PANEL_DEPTH - 1) / PANEL_DEPTH, 1), depth = most((k + pieces - 1) / pieces, 1);
    i64 band = most((1 << 18) / (depth * (i64)sizeof(T)) / TILE_ROWS, 8) * TILE_ROWS; /* rows of a that stay in cache */
    i64 width = c.column == 1 ? PANEL : 1;
    for (i64 p = 0; p < k || p == 0; p += depth, flags |= ADDING) for (i64 top = 0; top < m; top += band) {
        i64 length = least(depth, k - p), bottom = least(top + band, m);
        for (i64 j = 0; j < n; j += width) {
            int columns = least(width, n - j);
            const T *right = (const T *)b.start + p * b.row + j * b.column;
            i64 stride = b.row * (i64)sizeof(T); /* a multiple of 1,024 bytes uses few of the cache's sets */
            int scattered = stride * length > 1 << 14 && m > (stride % 1024 ? 12 : 3) * TILE_ROWS;
            int packed = b.column != 1 || columns % W || scattered;
            if (packed) pack_T(panel, length, columns, right, b.row, b.column);
            tiles_T(bottom - top, columns, length, flags, (T *)c.start + top * c.row + j * c.column, c.row,
                    (const T *)a.start + top * a.row + p * a.column, a.row, a.column,
                    packed ? panel : right, packed ? PANEL : b.row);
        }
    }
}

/* The stride that BLAS needs for a matrix, or 0 if it cannot take it. */
static int leading_T(Matrix x, i64 rows, i64 columns) {
    i64 stride = x.column == 1 ? x.row : x.row == 1 ? x.column : 0;
    return stride >= (x.column == 1 ? columns : rows) && most(stride, most(rows, columns)) <= INT32_MAX ? stride : 0;
}

static int has_nan_T(Matrix c, i64 m, i64 n) {
    mT found = {0};
    for (i64 i = 0; i < m; i++) for (i64 j = 0; j < n; j += W) {
        vT x = load_T((const T *)c.start + i * c.row + j, least(n - j, W));
        found |= x != x;
    }
    return any_vT(found);
}

typedef struct { i64 m, n, k, piece; int flags, by_rows; Matrix c, a, b; } Product_T;

static void product_task_T(void *job, i64 task, int thread) {
    Product_T p = *(Product_T *)job;
    i64 first = task * p.piece;
    p.c.start = (const T *)p.c.start + first * (p.by_rows ? p.c.row : p.c.column);
    if (p.by_rows) p.a.start = (const T *)p.a.start + first * p.a.row, p.m = least(p.piece, p.m - first);
    else p.b.start = (const T *)p.b.start + first * p.b.column, p.n = least(p.piece, p.n - first);
    if (p.flags & UPPER) p.m = least(p.m, first + p.n);
    int a_stride = leading_T(p.a, p.m, p.k), b_stride = leading_T(p.b, p.k, p.n), c_stride = leading_T(p.c, p.m, p.n);
    if (p.flags & MAY_USE_BLAS && a_stride && b_stride && c_stride && p.c.column == 1) {
        /* Fortran sees each matrix transposed, so the operands swap places. */
        ((void (*)(ARGUMENTS_13))(sizeof(T) == 8 ? blas.dgemm : blas.sgemm))(
            p.b.column == 1 ? "N" : "T", p.a.column == 1 ? "N" : "T", INT(p.n), INT(p.m), INT(p.k), &(T){1},
            (P)p.b.start, &b_stride, (P)p.a.start, &a_stride, &(T){0}, (P)p.c.start, &c_stride);
        if (!(p.flags & (A_ABSORBS | B_ABSORBS)) || !has_nan_T(p.c, p.m, p.n)) return;
    }
    own_product_T(p.m, p.n, p.k, p.flags, p.c, p.a, p.b);
}

/* c = a @ b, or with ADDING c += a @ b. */
static void product_T(i64 m, i64 n, i64 k, int flags, Matrix c, Matrix a, Matrix b) {
    f64 work = (f64)m * n * k * sizeof(T);
    if (flags & SYMMETRIC && c.column == 1 && n > PANEL) {
        product_T(m, n, k, (flags & ~SYMMETRIC) | UPPER, c, a, b);
        return mirror_T((T *)c.start, n, c.row);
    }
    if (work < 4e6 && !(flags & UPPER)) return own_product_T(m, n, k, flags, c, a, b);
    if (!blas.dgemm || flags & ADDING || least(least(m, n), k) < BLAS_SIDE) flags &= ~MAY_USE_BLAS;
    int uses_blas = flags & MAY_USE_BLAS, shares = flags & THREADED && (!uses_blas || blas.set_threads);
    int threads = shares ? fmin(thread_count(), work / 2e6) : 1, by_rows = m >= n && !(flags & UPPER);
    /* OpenBLAS rounds a row by its place in a tile of up to 12, so pieces start where its tiles would. */
    i64 size = by_rows ? m : n, unit = !by_rows ? PANEL : uses_blas ? 12 : TILE_ROWS;
    i64 pieces = flags & UPPER ? 12 : threads, piece = ((size + pieces - 1) / pieces + unit - 1) / unit * unit;
    i64 tasks = (size + piece - 1) / piece;
    Product_T job = {m, n, k, piece, flags, by_rows, c, a, b};
    if (uses_blas) hold_blas(1);
    run_tasks(product_task_T, &job, tasks, least(threads, tasks));
    if (uses_blas) hold_blas(-1);
}
