// What the decoder does to each token by itself. Shapes are as in network.py.
#include "vector.h"
#include "attention_metadata.h"

#define WORTH_THREADS 16384  // elements; fewer are done before another thread has started

INLINE float inverse_rms(vec squares, long size, float eps) { return 1 / sqrtf(sum_lanes(squares) / size + eps); }

// residual += update, unless that is null; out = its RMS norm times `gain`. `out` may be `update`.
void add_norm(void *out, void *residual, const void *update, const float *gain, long tokens, long size, float eps,
              bool bf16, long threads) {
#pragma omp parallel for num_threads(threads) if (tokens * size > WORTH_THREADS)
    for (long token = 0; token < tokens; token++) {
        long row = token * size;
        vec squares = {0};
        for (long i = 0; i < size; i += LANES) {
            vec x = load(residual, row + i, size - i, bf16);
            if (update) store(residual, row + i, size - i, bf16, x += load(update, row + i, size - i, bf16));
            squares += x * x;
        }
        float scale = inverse_rms(squares, size, eps);
        for (long i = 0; i < size; i += LANES) {
            vec x = load(residual, row + i, size - i, bf16) * scale;
            store(out, row + i, size - i, bf16, x * load(gain, i, size - i, false));
        }
    }
}

// out [T, size] from gate_up [T, 2 size]. Both activations are the gate times a sigmoid.
void gated(void *out, const void *gate_up, long tokens, long size, bool gelu, bool bf16, long threads) {
#pragma omp parallel for num_threads(threads) if (2 * tokens * size > WORTH_THREADS)
    for (long token = 0; token < tokens; token++)
        for (long i = 0; i < size; i += LANES) {
            vec gate = load(gate_up, 2 * token * size + i, size - i, bf16);
            vec up = load(gate_up, (2 * token + 1) * size + i, size - i, bf16);
            vec x = gate;
            if (gelu) x *= 1.59576912f + 0.07135482f * gate * gate;
            vec small = exp_negative(choose(x < 0, x, -x));  // so that neither side can overflow
            store(out, token * size + i, size - i, bf16, gate * up * choose(gate < 0, small, splat(1)) / (1 + small));
        }
}

// One head, from qkv[from] to out[to]: its norm unless `gain` is null, and then the rotation.
INLINE void rotate(void *out, long to, const void *qkv, long from, const float *gain, const float *cos,
                   const float *sin, long size, float eps, bool bf16) {
    vec squares = {0};
    for (long i = 0; gain && i < size; i += LANES) {
        vec x = load(qkv, from + i, size - i, bf16);
        squares += x * x;
    }
    for (long half = size / 2, i = 0; i < half; i += LANES) {
        long left = half - i;
        vec a = load(qkv, from + i, left, bf16), b = load(qkv, from + half + i, left, bf16);
        if (gain) {
            a *= inverse_rms(squares, size, eps) * load(gain, i, left, false);
            b *= inverse_rms(squares, size, eps) * load(gain, half + i, left, false);
        }
        vec c = load(cos, i, left, false), s = load(sin, i, left, false);
        store(out, to + i, left, bf16, a * c - b * s);
        store(out, to + half + i, left, bf16, b * c + a * s);
    }
}

// Rotates the queries in place, and writes the rotated keys and the values to their slots of one layer's cache.
void rotate_and_cache(void *qkv, void *keys, void *values, const float *q_gain, const float *k_gain, const Work *work,
                      float eps, long threads) {
    bool bf16 = work->bf16;
    long size = work->size, q_width = work->heads * size, kv_width = work->kv_heads * size, bytes = bf16 ? 2 : 4;
#pragma omp parallel for num_threads(threads) if (work->tokens * (q_width + 2 * kv_width) > WORTH_THREADS)
    for (long token = 0; token < work->tokens; token++) {
        long q = token * (q_width + 2 * kv_width), k = q + q_width, v = k + kv_width;
        long slot = work->slots[token] * kv_width, angles = work->positions[token] * size / 2;
        const float *cos = work->cos + angles, *sin = work->sin + angles;
        for (long i = 0; i < q_width; i += size) rotate(qkv, q + i, qkv, q + i, q_gain, cos, sin, size, eps, bf16);
        for (long i = 0; i < kv_width; i += size) rotate(keys, slot + i, qkv, k + i, k_gain, cos, sin, size, eps, bf16);
        memcpy((char *)values + slot * bytes, (char *)qkv + v * bytes, kv_width * bytes);
    }
}
