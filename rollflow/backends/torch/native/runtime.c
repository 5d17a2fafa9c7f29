/* What every generated program starts with. It needs only GCC's or Clang's vector extension. */

#include <stdint.h>

typedef float f32;
typedef double f64;
typedef int64_t i64;
typedef int32_t i32;
typedef uint8_t u8;

#define INLINE static inline __attribute__((always_inline))
#define KERNEL static __attribute__((noinline))
#define INF __builtin_inff()

/* These keep a NaN from either side, as PyTorch's do. */
#define MAX(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define MIN(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))

/* Subnormal numbers, which Adam's moments decay into, are very slow on x86. They count as zero. */
#ifdef __SSE__
#define FLOAT_MODE() __builtin_ia32_stmxcsr()
#define SET_FLOAT_MODE(mode) __builtin_ia32_ldmxcsr(mode)
#else
#define FLOAT_MODE() 0
#define SET_FLOAT_MODE(mode) (void)(mode)
#endif
#define FLUSH_TO_ZERO 0x8040

/* The threads of a kernel each take a run of its outputs. A run starts at a multiple of `unit`, so
   that each output is computed in the same way, however many threads there are. */
#ifdef _OPENMP
#include <omp.h>
#define SPLIT(call) ({ \
    if (threads == 1) call; \
    else { _Pragma("omp parallel num_threads(threads)") { \
        i64 part = omp_get_thread_num(), parts = omp_get_num_threads(); \
        unsigned mode = FLOAT_MODE(); \
        SET_FLOAT_MODE(mode | FLUSH_TO_ZERO); call; SET_FLOAT_MODE(mode); \
    } } 0; })
#else
#define SPLIT(call) call
#endif
INLINE i64 run_start(i64 size, i64 unit, i64 part, i64 parts) {
    return part == parts ? size : size / unit * part / parts * unit;
}
#define START(size, unit) run_start(size, unit, part, parts)
#define STOP(size, unit) run_start(size, unit, part + 1, parts)

/* exp(x) = 2^n exp(r) with |r| <= ln(2) / 2. Unlike libm's, a loop of it is vectorised. */
INLINE f32 exp32(f32 x) {
    const f32 rounder = 12582912.f; /* 1.5 * 2^23: adding it leaves an integer in the low bits. */
    f32 c = x < -86.5f ? -86.5f : x;
    c = c > 89.f ? 89.f : c;
    union { f32 value; uint32_t bits; } half = {c * 1.44269504f + rounder};
    f32 n = half.value - rounder, r = c - n * 0.693359375f + n * 2.12194440e-4f;
    f32 series = 1 / 360.f;
    series = series * r + 1 / 60.f;
    series = series * r + 1 / 12.f;
    series = series * r + 1 / 3.f;
    series = ((series * r + 1) * r + 2) * r + 2; /* 2 exp(r) */
    half.bits = (half.bits + 126) << 23;         /* 2^(n - 1), which is finite where 2^n is not. */
    return x < -86.5f ? 0 : series * half.value;
}

/* Near zero the subtraction would lose its digits, so the series takes over. */
INLINE f32 tanh32(f32 x) {
    f32 far = 2 / (1 + exp32(-2 * x)) - 1;
    return x * x < 0.002f ? x - x * x * x * (1 / 3.f) : far;
}

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define ROWS 6    /* A tile of ROWS by two vectors, with its operands, fills 16 registers. */
#define DEPTH 256 /* So that a packed panel stays in the first-level cache. */
typedef f32 vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Multiplies all rows of `a` by one packed panel. Adds `first`, or with none what `c` holds. */
INLINE void tiles(int vectors, i64 m, i64 width, i64 depth, const f32 *a, i64 a_row, i64 a_step,
                  const f32 *panel, const f32 *first, f32 *c, i64 c_row) {
    for (i64 i = 0; i < m; i += ROWS) {
        vec sums[ROWS][2];
        const f32 *rows[ROWS];
#pragma GCC unroll 6
        for (int r = 0; r < ROWS; r++) {
            rows[r] = a + (i + r < m ? i + r : m - 1) * a_row;
            sums[r][0] = sums[r][1] = (vec){0};
            if (first) sums[r][0] = *(vec *)first, sums[r][1] = *(vec *)(first + LANES);
        }
        for (i64 k = 0, at = 0; k < depth; k++, at += a_step) {
            const vec *b = (const vec *)(panel + k * 2 * LANES);
#pragma GCC unroll 6
            for (int r = 0; r < ROWS; r++) {
                sums[r][0] += rows[r][at] * b[0];
                if (vectors == 2) sums[r][1] += rows[r][at] * b[1];
            }
        }
#pragma GCC unroll 6
        for (int r = 0; r < ROWS; r++) {
            if (i + r >= m) break;
            f32 *out = c + (i + r) * c_row;
            if (vectors == 2 && width == 2 * LANES) {
                if (!first) sums[r][0] += *(vec *)out, sums[r][1] += *(vec *)(out + LANES);
                *(vec *)out = sums[r][0], *(vec *)(out + LANES) = sums[r][1];
            } else {
                vec row[2] = {sums[r][0], sums[r][1]};
                for (i64 j = 0; j < width; j++) out[j] = ((f32 *)row)[j] + (first ? 0 : out[j]);
            }
        }
    }
}

/* c[m, n] = a[m, k] b[k, n] + bias[n]. `c` is contiguous, and `bias` may be null. */
KERNEL void matmul(i64 m, i64 n, i64 k, const f32 *a, i64 a_row, i64 a_step, const f32 *b,
                   i64 b_step, i64 b_column, const f32 *bias, f32 *c, i64 part, i64 parts) {
    f32 panel[DEPTH * 2 * LANES] __attribute__((aligned(64))), start[2 * LANES];
    a += START(m, 1) * a_row, c += START(m, 1) * n, m = STOP(m, 1) - START(m, 1);
    for (i64 from = 0; from < k; from += DEPTH) {
        i64 depth = k - from < DEPTH ? k - from : DEPTH;
        for (i64 j = 0; j < n; j += 2 * LANES) {
            i64 width = n - j < 2 * LANES ? n - j : 2 * LANES;
            for (i64 d = 0; d < depth; d++) {
                const f32 *source = b + (from + d) * b_step + j * b_column;
                vec *packed = (vec *)(panel + d * 2 * LANES);
                if (b_column == 1 && width == 2 * LANES) {
                    packed[0] = *(vec *)source, packed[1] = *(vec *)(source + LANES);
                } else {
                    packed[0] = packed[1] = (vec){0};
                    for (i64 w = 0; w < width; w++) ((f32 *)packed)[w] = source[w * b_column];
                }
            }
            for (i64 w = 0; w < 2 * LANES; w++) start[w] = bias && w < width ? bias[j + w] : 0;
            const f32 *first = from ? 0 : start, *left = a + from * a_step;
            if (width > LANES) tiles(2, m, width, depth, left, a_row, a_step, panel, first, c + j, n);
            else tiles(1, m, width, depth, left, a_row, a_step, panel, first, c + j, n);
        }
    }
}
