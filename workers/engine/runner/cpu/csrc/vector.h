// Portable SIMD at the processor's native width, in the vector extension that GCC and clang share.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(LANES)  // tests set it, to run a width that their processor lacks
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#if defined(__AVX512BF16__) && LANES == 16
#define MULTIPLIES_PAIRS
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")  // for loops of constant length, so their arrays become registers

typedef float vec __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t bf16vec __attribute__((vector_size(2 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16), may_alias));

INLINE long min_long(long a, long b) { return a < b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }

INLINE vec splat(float x) { return x - (vec){0}; }  // subtracting zero is exact, so it compiles to nothing
INLINE vec blend(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec max_vec(vec a, vec b) { return blend(b > a, b, a); }

INLINE ivec lane_numbers(void) {
    ivec numbers;
    UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

INLINE float sum_lanes(vec x) {
    union { vec whole; quad quads[LANES / 4]; } parts = {x};
    quad sum = parts.quads[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += parts.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float max_lane(vec x) {
    float largest = x[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) largest = x[lane] > largest ? x[lane] : largest;
    return largest;
}

// exp(x) for x <= 0. It is exactly 1 at 0 and exactly 0 below -87, and NaN stays NaN.
INLINE vec exp_negative(vec x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;  // x - n ln 2, with ln 2 in two parts
    vec series = splat(1.f / 720);
    series = ((((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + .5f) * r + 1;
    return blend(x < -87, splat(0), (series * r + 1) * (vec)(((uvec)shifted + 127) << 23));
}

// A 32-bit word can hold a pair of bfloat16.
INLINE vec low_halves(uvec pairs) { return (vec)(pairs << 16); }
INLINE vec high_halves(uvec pairs) { return (vec)(pairs & 0xffff0000); }

INLINE uvec splat_pair(const void *data, long at) {
    uint32_t pair;
    memcpy(&pair, (const uint16_t *)data + at, sizeof pair);
    return pair + (uvec){0};
}

// Adds the dot product of each lane's bfloat16 pairs in `a` and `b` to `sums`.
INLINE vec add_pairs(vec sums, uvec a, uvec b) {
#ifdef MULTIPLIES_PAIRS
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
    return sums + low_halves(a) * low_halves(b) + high_halves(a) * high_halves(b);
#endif
}

// Tensors hold float32, or bfloat16 if `bf16`. Arithmetic is always float32.

// Loads a vector from index `at`. Only `left` elements may be read, and the lanes past them are zero.
INLINE vec load(const void *data, long at, long left, bool bf16) {
    if (__builtin_expect(left < LANES, 0)) {
        uint32_t bits[LANES] = {0};
        for (int lane = 0; lane < left; lane++)
            if (bf16) bits[lane] = (uint32_t)((const uint16_t *)data)[at + lane] << 16;
            else memcpy(bits + lane, (const float *)data + at + lane, 4);
        return *(unaligned_vec *)bits;
    }
    if (!bf16) return *(const unaligned_vec *)((const float *)data + at);
    bf16vec halves;
    memcpy(&halves, (const uint16_t *)data + at, sizeof halves);
    return (vec)(__builtin_convertvector(halves, uvec) << 16);
}

INLINE void store(void *data, long at, long left, bool bf16, vec x) {
    if (bf16) {
        uvec bits = (uvec)blend(x == x, x, splat(NAN));  // rounding could carry other NaNs into the sign bit
        // Rounds to nearest even.
        bf16vec halves = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, bf16vec);
        if (left >= LANES) memcpy((uint16_t *)data + at, &halves, sizeof halves);
        else memcpy((uint16_t *)data + at, &halves, 2 * left);
    } else if (__builtin_expect(left >= LANES, 1)) {
        *(unaligned_vec *)((float *)data + at) = x;
    } else {
        vec spilled = x;
        memcpy((float *)data + at, &spilled, 4 * left);
    }
}
