/* Types, and vectors of the host's width. A comparison of vectors gives a mask: all ones in each lane where it holds. */

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLLED _Pragma("GCC unroll 16")

typedef double f64;
typedef float f32;
typedef int64_t i64;
typedef int32_t i32;
typedef int16_t i16;
typedef int8_t i8;
typedef uint64_t u64;
typedef uint32_t u32;
typedef uint16_t u16;
typedef uint8_t u8;
typedef uint8_t b8; /* NumPy's bool: any byte but 0 is true */

#if defined(__AVX512DQ__) && defined(WIDEST_VECTORS) && !defined(GRADFUSE_PORTABLE)
#define VECTOR_BYTES 64
#define LANES_f64(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#define LANES_f32(f) LANES_f64(f), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#define LANES_f64(f) f(0), f(1), f(2), f(3)
#define LANES_f32(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define VECTOR_BYTES 16
#define LANES_f64(f) f(0), f(1)
#define LANES_f32(f) f(0), f(1), f(2), f(3)
#endif
enum { WIDTH_f64 = VECTOR_BYTES / 8, WIDTH_f32 = VECTOR_BYTES / 4 };

#define LANE_NUMBER(l) l
#define LANE_SAME(l) x
#define LANE_LOADED(l) (l < n ? p[l] : 0)

/* Lane l of the result is lane(l) of a and b, end to end. */
#ifdef __clang__
#define SHUFFLED(T, a, b, lane) __builtin_shufflevector(a, b, LANES_##T(lane))
#else
#define SHUFFLED(T, a, b, lane) __builtin_shuffle(a, b, (m##T){LANES_##T(lane)})
#endif

#define DEFINE_VECTOR(T, I, U)                                                                            \
    typedef T v##T __attribute__((vector_size(VECTOR_BYTES)));                                            \
    typedef I m##T __attribute__((vector_size(VECTOR_BYTES)));                                            \
    typedef U u##T __attribute__((vector_size(VECTOR_BYTES)));                                            \
    typedef T unaligned_##T __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)), may_alias));    \
    INLINE v##T splat_##T(T x) { return (v##T){LANES_##T(LANE_SAME)}; }                                   \
    INLINE m##T splat_mask_##T(int truth) { I x = -(I)(truth != 0); return (m##T){LANES_##T(LANE_SAME)}; } \
    INLINE m##T first_##T(int n) { return (m##T){LANES_##T(LANE_NUMBER)} < (I)n; }                        \
    /* y -= factor * x */                                                                                 \
    INLINE void take_multiple_##T(i64 n, T *y, T factor, const T *x) {                                    \
        i64 i = 0, lanes = VECTOR_BYTES / sizeof(T);                                                      \
        for (; i + lanes <= n; i += lanes) *(unaligned_##T *)(y + i) -= factor * *(unaligned_##T *)(x + i); \
        for (; i < n; i++) y[i] -= factor * x[i];                                                         \
    }                                                                                                     \
    /* x where the mask is set, else 0 */                                                                 \
    INLINE v##T keep_v##T(m##T mask, v##T x) { return (v##T)(mask & (m##T)x); }

DEFINE_VECTOR(f64, i64, u64)
DEFINE_VECTOR(f32, i32, u32)

/* x86's builtins build much faster than <immintrin.h>. gcc keeps them, but clang drops each one once it can make the
   same instruction of portable code, so each has a portable form. GRADFUSE_PORTABLE chooses those, for tests. */
#if VECTOR_BYTES != 32 || defined(GRADFUSE_PORTABLE)
#define HAS_X86(builtin) 0
#elif defined(__clang__)
#define HAS_X86(builtin) __has_builtin(builtin)
#else
#define HAS_X86(builtin) 1
#endif

#if defined(__clang__) && !defined(GRADFUSE_PORTABLE)
#define HAS_ELEMENTWISE(name) __has_builtin(__builtin_elementwise_##name)
#else
#define HAS_ELEMENTWISE(name) 0
#endif

#if (defined(__AVX__) && defined(__FMA__)) || defined(__aarch64__)
#define FUSED 1 /* fma rounds once */
#else
#define FUSED 0
#endif

#if VECTOR_BYTES == 64 && !HAS_ELEMENTWISE(fma)
#define FMA_f64(a, b, c) __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4)
#define FMA_f32(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4)
#elif FUSED && HAS_X86(__builtin_ia32_vfmaddpd256)
#define FMA_f64(a, b, c) __builtin_ia32_vfmaddpd256(a, b, c)
#define FMA_f32(a, b, c) __builtin_ia32_vfmaddps256(a, b, c)
#elif HAS_ELEMENTWISE(fma) && FUSED
#define FMA_f64 __builtin_elementwise_fma
#define FMA_f32 __builtin_elementwise_fma
#elif FUSED
#define LANE_FMA_f64(l) __builtin_fma(a[l], b[l], c[l])
#define LANE_FMA_f32(l) __builtin_fmaf(a[l], b[l], c[l])
#define FMA_f64(a, b, c) (vf64){LANES_f64(LANE_FMA_f64)}
#define FMA_f32(a, b, c) (vf32){LANES_f32(LANE_FMA_f32)}
#else
#define FMA_f64(a, b, c) a * b + c
#define FMA_f32(a, b, c) a * b + c
#endif

#if VECTOR_BYTES == 64 && !defined(__clang__)
#define SQRT_f64(x) __builtin_ia32_sqrtpd512_mask(x, x, -1, 4)
#define SQRT_f32(x) __builtin_ia32_sqrtps512_mask(x, x, -1, 4)
#elif HAS_X86(__builtin_ia32_sqrtpd256)
#define SQRT_f64(x) __builtin_ia32_sqrtpd256(x)
#define SQRT_f32(x) __builtin_ia32_sqrtps256(x)
#elif HAS_ELEMENTWISE(sqrt)
#define SQRT_f64 __builtin_elementwise_sqrt
#define SQRT_f32 __builtin_elementwise_sqrt
#else
#define LANE_SQRT_f64(l) __builtin_sqrt(x[l])
#define LANE_SQRT_f32(l) __builtin_sqrtf(x[l])
#define SQRT_f64(x) (vf64){LANES_f64(LANE_SQRT_f64)}
#define SQRT_f32(x) (vf32){LANES_f32(LANE_SQRT_f32)}
#endif

#if HAS_X86(__builtin_ia32_blendvpd256)
#define WHERE_f64(mask, a, b) __builtin_ia32_blendvpd256(b, a, (vf64)mask)
#define WHERE_f32(mask, a, b) __builtin_ia32_blendvps256(b, a, (vf32)mask)
#else
#define WHERE_f64(mask, a, b) (vf64)((mask & (mf64)a) | (~mask & (mf64)b))
#define WHERE_f32(mask, a, b) (vf32)((mask & (mf32)a) | (~mask & (mf32)b))
#endif

#if VECTOR_BYTES == 64
typedef long long Quadwords __attribute__((vector_size(64)));
#define ANY_f64(mask) __builtin_ia32_cvtq2mask512((Quadwords)mask)
#define ANY_f32(mask) __builtin_ia32_cvtd2mask512(mask)
#elif HAS_X86(__builtin_ia32_movmskpd256)
#define ANY_f64(mask) __builtin_ia32_movmskpd256((vf64)mask)
#define ANY_f32(mask) __builtin_ia32_movmskps256((vf32)mask)
#elif VECTOR_BYTES == 32
#define ANY_f64(mask) (mask[0] | mask[1] | mask[2] | mask[3]) != 0
#define ANY_f32(mask) ANY_f64(((mf64)mask))
#else
#define ANY_f64(mask) (mask[0] | mask[1]) != 0
#define ANY_f32(mask) ANY_f64(((mf64)mask))
#endif

#if VECTOR_BYTES == 64
#define FIRST_LANES(n) (n <= 0 ? 0 : (1u << n) - 1)
#define LOAD_f64(p, n) __builtin_ia32_loadupd512_mask(p, (vf64){0}, FIRST_LANES(n))
#define LOAD_f32(p, n) __builtin_ia32_loadups512_mask(p, (vf32){0}, FIRST_LANES(n))
#define STORE_f64(p, n, x) __builtin_ia32_storeupd512_mask(p, x, FIRST_LANES(n))
#define STORE_f32(p, n, x) __builtin_ia32_storeups512_mask(p, x, FIRST_LANES(n))
#else
#define LOAD_f64(p, n) (vf64){LANES_f64(LANE_LOADED)}
#define LOAD_f32(p, n) (vf32){LANES_f32(LANE_LOADED)}
#define STORE_f64(p, n, x) UNROLLED for (int l = 0; l < (int)(sizeof x / sizeof *p) - 1; l++) if (l < n) p[l] = x[l]
#define STORE_f32 STORE_f64
#endif

#define DEFINE_BASICS(T)                                                                          \
    /* a * b + c, rounded once where the host can */                                              \
    INLINE v##T fma_v##T(v##T a, v##T b, v##T c) { return FMA_##T(a, b, c); }                     \
    INLINE v##T where_v##T(m##T mask, v##T a, v##T b) { return WHERE_##T(mask, a, b); }           \
    INLINE v##T sqrt_v##T(v##T x) { return SQRT_##T(x); }                                         \
    INLINE int any_v##T(m##T mask) { return ANY_##T(mask); }                                      \
    INLINE v##T abs_v##T(v##T x) { return keep_v##T(~(m##T)splat_##T(-0.0), x); }                 \
    INLINE v##T copysign_v##T(v##T x, v##T sign) {                                                \
        return (v##T)((m##T)abs_v##T(x) | ((m##T)sign & (m##T)splat_##T(-0.0)));                  \
    }                                                                                             \
    /* The first n lanes come from memory, or go to it. The others read as 0. */                  \
    INLINE v##T load_##T(const T *p, int n) {                                                     \
        if (n == WIDTH_##T) return *(const unaligned_##T *)p;                                     \
        return LOAD_##T(p, n);                                                                    \
    }                                                                                             \
    INLINE void store_##T(T *p, int n, v##T x) {                                                  \
        if (n == WIDTH_##T) *(unaligned_##T *)p = x;                                              \
        else STORE_##T(p, n, x);                                                                  \
    }

DEFINE_BASICS(f64)
DEFINE_BASICS(f32)
