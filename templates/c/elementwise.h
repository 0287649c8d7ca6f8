/* What loop nests are written in. Each function has a form for scalars and one for vectors, with the same bits. */

/* The body runs for each vector from start to stop, with `lanes` in use: all of them, and `rest` in a last one. */
#define FOR_VECTORS(...) VECTOR_LOOP(, __VA_ARGS__)
#define FOR_FEW_VECTORS(...) VECTOR_LOOP(UNROLLED, __VA_ARGS__)
#define VECTOR_LOOP(pragma, T, i, start, stop, rest, ...) {                     \
    i64 i = (start);                                                            \
    const i64 end_ = (stop) - WIDTH_##T;                                        \
    pragma for (; i <= end_; i += WIDTH_##T) {                                  \
        const int lanes = WIDTH_##T;                                            \
        __VA_ARGS__                                                             \
    }                                                                           \
    if ((rest) != 0 && i < (stop)) {                                            \
        const int lanes = (rest);                                               \
        __VA_ARGS__                                                             \
    }                                                                           \
}
#define EACH_LANE(T) UNROLLED for (int lane = 0; lane < WIDTH_##T; lane++) if (lane < lanes)
#define LANEWISE(T, value) ({ v##T v_ = {0}; EACH_LANE(T) v_[lane] = (value); v_; })
#define MAP1(T, function, x) ({ v##T x_ = x; LANEWISE(T, function(x_[lane])); })
#define MAP2(T, function, x, y) ({ v##T x_ = x, y_ = y; LANEWISE(T, function(x_[lane], y_[lane])); })

INLINE i64 floor_divide(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
INLINE i64 modulo(i64 a, i64 b) { return b == 0 ? 0 : a - b * floor_divide(a, b); }
INLINE i64 wrapped(i64 i, i64 size) {
    i64 near = i < 0 ? i + size : i >= size ? i - size : i;
    return USUALLY((u64)near < (u64)size) ? near : modulo(i, size);
}
INLINE i64 truncated_i64(f64 x) { return fabs(x) < 0x1p63 ? (i64)x : INT64_MIN; }
INLINE i32 truncated_i32(f64 x) { return fabs(x) < 0x1p31 ? (i32)x : INT32_MIN; }

/* An index as NumPy takes it. One that is out of range sets `bad`, and stands for 0 until the call is given up. */
INLINE i64 checked(i64 i, i64 size, int *bad) {
    if (USUALLY((u64)i < (u64)size)) return i;
    if (i < 0 && i >= -size) return i + size;
    *bad = 1;
    return 0;
}

/* How many items of a mask are true, and then where. Both pass over eight false ones at a time. */
INLINE int is_blank(const b8 *mask, i64 i, i64 n) { return i + 8 <= n && !memcmp(mask + i, (b8[8]){0}, 8); }
INLINE i64 count_true(const b8 *mask, i64 n) {
    i64 count = 0;
    for (i64 i = 0; i < n; i += 8)
        if (!is_blank(mask, i, n)) for (i64 j = i; j < least(i + 8, n); j++) count += mask[j] != 0;
    return count;
}
INLINE void find_true(const b8 *mask, i64 n, i64 *found, i64 count) {
    for (i64 i = 0, k = 0; i < n; i += 8)
        if (!is_blank(mask, i, n)) for (i64 j = i; j < least(i + 8, n) && k < count; j++) found[k] = j, k += mask[j] != 0;
}

#define LANE_SWAPPED_1(l) x[l ^ 1]
#define LANE_SWAPPED_2(l) x[(l ^ 2) % (sizeof x / sizeof x[0])]
#define LANE_SWAPPED_4(l) x[(l ^ 4) % (sizeof x / sizeof x[0])]
#define LANE_SWAPPED_8(l) x[(l ^ 8) % (sizeof x / sizeof x[0])]
#define WIDTH_OF(x) (int)(sizeof x / sizeof x[0])
#define LANE_ALTERNATE(l) (2 * l + (2 * l >= WIDTH_OF(a)))
#define LANE_REVERSED(l) (WIDTH_OF(a) - 1 - l)
#define LANE_BEFORE(l) (l + WIDTH_OF(a) - 1)
#define LANE_AFTER(l) (l + 1)
#define LANE_FIRST_PAIRS(l) (l / 2 + l % 2 * WIDTH_OF(a))
#define LANE_LAST_PAIRS(l) (LANE_FIRST_PAIRS(l) + WIDTH_OF(a) / 2)
#define LANE_WORD(l) words[l / 4]
#define LANE_BYTE(l) 0xFFu << 8 * (l % 4)

#define DEFINE_ACROSS(T, name, combined)                                                           \
    INLINE T across_##name##_##T(v##T x) {                                                         \
        v##T y;                                                                                    \
        if (WIDTH_##T > 8) y = (v##T){LANES_##T(LANE_SWAPPED_8)}, x = combined;                    \
        if (WIDTH_##T > 4) y = (v##T){LANES_##T(LANE_SWAPPED_4)}, x = combined;                    \
        if (WIDTH_##T > 2) y = (v##T){LANES_##T(LANE_SWAPPED_2)}, x = combined;                    \
        y = (v##T){LANES_##T(LANE_SWAPPED_1)}, x = combined;                                       \
        return x[0];                                                                               \
    }

/* V is a scalar or a vector type, and ALL(c) gives a constant that type. */
#define DEFINE_CHOICES(V, ALL)                                                                              \
    INLINE V maximum_##V(V a, V b) { return where_##V((a >= b) | (a != a), a, b); }                         \
    INLINE V minimum_##V(V a, V b) { return where_##V((a <= b) | (a != a), a, b); }                         \
    INLINE V sign_##V(V x) { return where_##V(x > 0, ALL(1), where_##V(x < 0, ALL(-1), keep_##V(x != x, x))); } \
    /* The slope of maximum(a, b) in a. */                                                                  \
    INLINE V share_##V(V a, V b) { return where_##V(a == b, ALL(0.5), keep_##V(a > b, ALL(1))); }           \
    /* Exactly 0 where a is 0, even if b is inf or NaN: a discarded value has no say in a gradient. */      \
    INLINE V absorb_##V(V a, V b) { return keep_##V(a != 0, a * b); }                                       \
    INLINE V absorb_both_##V(V a, V b) { return keep_##V((a != 0) & (b != 0), a * b); }                     \
    INLINE V absorb_divide_##V(V a, V b) { return keep_##V(a != 0, a / b); }                                \
    /* Knuth's two-sum: `error` gathers what rounding takes from `total`. */                                \
    INLINE void accumulate_##V(V *total, V *error, V x) {                                                   \
        V sum = *total + x, taken = sum - *total;                                                           \
        *error += (*total - (sum - taken)) + (x - taken);                                                   \
        *total = sum;                                                                                       \
    }                                                                                                       \
    INLINE V corrected_##V(V total, V error) { return total + keep_##V(error - error == 0, error); }

#define ON_SCALARS(T, name) MATH T name##_##T(T x) { return name##_v##T(splat_##T(x))[0]; }
#define ON_LANES(T, name) MATH v##T name##_v##T(v##T a, v##T b) { int lanes = WIDTH_##T; return MAP2(T, name##_##T, a, b); }

#define DEFINE_ELEMENTWISE(T, f)                                                                            \
    INLINE T where_##T(int truth, T a, T b) { return truth ? a : b; }                                       \
    INLINE T keep_##T(int truth, T x) { return truth ? x : 0; }                                             \
    INLINE int any_##T(int truth) { return truth; }                                                         \
    INLINE T abs_##T(T x) { return fabs##f(x); }                                                            \
    INLINE T sqrt_##T(T x) { return sqrt##f(x); }                                                           \
    INLINE T copysign_##T(T x, T sign) { return copysign##f(x, sign); }                                     \
    DEFINE_CHOICES(T, (T))                                                                                  \
    DEFINE_CHOICES(v##T, splat_##T)                                                                         \
    DEFINE_ACROSS(T, add, x + y)                                                                            \
    DEFINE_ACROSS(T, multiply, x * y)                                                                       \
    DEFINE_ACROSS(T, maximum, maximum_v##T(x, y))                                                           \
    DEFINE_ACROSS(T, minimum, minimum_v##T(x, y))                                                           \
    /* x, with `fill` in the lanes that are not in use. */                                                  \
    INLINE v##T padded_##T(v##T x, int lanes, T fill) {                                                     \
        if (lanes == WIDTH_##T) return x;                                                                   \
        return fill == 0 ? keep_v##T(first_##T(lanes), x) : where_v##T(first_##T(lanes), x, splat_##T(fill)); \
    }                                                                                                       \
    INLINE m##T load_mask_##T(const b8 *p, int lanes) {                                                     \
        u32 words[4] = {0};                                                                                 \
        memcpy(words, p, lanes);                                                                            \
        return ((u##T){LANES_##T(LANE_WORD)} & (u##T){LANES_##T(LANE_BYTE)}) != 0;                          \
    }                                                                                                       \
    /* Every other item, and the items from p backward. Neither reads past those that it takes. */           \
    INLINE v##T load_alternate_##T(const T *p, int lanes) {                                                 \
        if (lanes < WIDTH_##T) return LANEWISE(T, p[2 * lane]);                                             \
        v##T a = load_##T(p, lanes), b = load_##T(p + lanes - 1, lanes);                                    \
        return SHUFFLED(T, a, b, LANE_ALTERNATE);                                                           \
    }                                                                                                       \
    INLINE v##T load_reversed_##T(const T *p, int lanes) {                                                  \
        if (lanes < WIDTH_##T) return LANEWISE(T, p[-lane]);                                                \
        v##T a = load_##T(p + 1 - lanes, lanes);                                                            \
        return SHUFFLED(T, a, a, LANE_REVERSED);                                                            \
    }                                                                                                       \
    INLINE void store_pairs_##T(T *p, int lanes, v##T a, v##T b) {                                          \
        store_##T(p, least(2 * lanes, WIDTH_##T), SHUFFLED(T, a, b, LANE_FIRST_PAIRS));                     \
        store_##T(p + WIDTH_##T, 2 * lanes - WIDTH_##T, SHUFFLED(T, a, b, LANE_LAST_PAIRS));                \
    }                                                                                                       \
    INLINE v##T load_wrapped_##T(const T *row, i64 i, i64 size, int lanes) {                                \
        if (i >= 0 && i + lanes <= size) return load_##T(row + i, lanes);                                   \
        if (lanes == WIDTH_##T && size >= lanes && (i == -1 || i + lanes == size + 1)) { /* a neighbour */   \
            v##T a = load_##T(row + size - lanes, lanes), b = load_##T(row, lanes);                         \
            return i == -1 ? SHUFFLED(T, a, b, LANE_BEFORE) : SHUFFLED(T, a, b, LANE_AFTER);                \
        }                                                                                                   \
        return LANEWISE(T, row[wrapped(i + lane, size)]);                                                   \
    }                                                                                                       \
    /* Python's % and //, whose remainder takes the divisor's sign. */                                      \
    MATH T modulo_##T(T a, T b) {                                                                           \
        T rest = fmod##f(a, b);                                                                             \
        return rest == 0 ? copysign##f(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;                     \
    }                                                                                                       \
    MATH T floor_divide_##T(T a, T b) {                                                                     \
        T rest = fmod##f(a, b), near = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));               \
        T whole = floor##f(near);                                                                           \
        return b == 0 ? a / b : near == 0 ? copysign##f(0, a / b) : whole + (near - whole > (T)0.5);        \
    }                                                                                                       \
    ON_LANES(T, modulo) ON_LANES(T, floor_divide)                                                           \
    MATH v##T expit_v##T(v##T x) {                                                                          \
        v##T small = exp_v##T(-abs_v##T(x));                                                                \
        return where_v##T(x >= 0, splat_##T(1), small) / (1 + small);                                       \
    }                                                                                                       \
    MATH v##T logaddexp_v##T(v##T a, v##T b) {                                                              \
        v##T gap = keep_v##T(a != b, -abs_v##T(a - b));                                                     \
        return maximum_v##T(a, b) + log1p_v##T(exp_v##T(gap));                                              \
    }                                                                                                       \
    MATH v##T log_expit_v##T(v##T x) { return -logaddexp_v##T(-x, splat_##T(0)); }                          \
    MATH v##T ndtr_v##T(v##T x) { return (T)0.5 * erfc_v##T(x * (T)-0.70710678118654752440); }              \
    MATH T logaddexp_##T(T a, T b) { return logaddexp_v##T(splat_##T(a), splat_##T(b))[0]; }                \
    MATH T pow_##T(T x, T y) { return pow_v##T(splat_##T(x), splat_##T(y))[0]; }                            \
    ON_SCALARS(T, exp) ON_SCALARS(T, expm1) ON_SCALARS(T, log) ON_SCALARS(T, log1p) ON_SCALARS(T, tanh)     \
    ON_SCALARS(T, sin) ON_SCALARS(T, cos) ON_SCALARS(T, erf) ON_SCALARS(T, erfc) ON_SCALARS(T, expit)       \
    ON_SCALARS(T, log_expit) ON_SCALARS(T, ndtr)

DEFINE_ELEMENTWISE(f64, )
DEFINE_ELEMENTWISE(f32, f)
