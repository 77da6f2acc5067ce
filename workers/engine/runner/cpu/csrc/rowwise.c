// The per-token kernels: RMSNorm, the gated activation, and RoPE with the KV cache write. Shapes are defined in
// models/interface.py.
#include "attention_metadata.h"
#include "vector.h"

#define PARALLEL_THRESHOLD 16384  // elements; fewer are done before another thread could start

INLINE float inverse_rms(vec squares, long size, float eps) { return 1 / sqrtf(sum_lanes(squares) / size + eps); }

// Adds `update` to `residual` unless it is null, and writes the RMSNorm of the sum to `out`, which may be `update`.
void add_rms_norm(void *out, void *residual, const void *update, const float *norm_weight, long tokens, long size,
                  float eps, bool bf16, long threads) {
#pragma omp parallel for num_threads(threads) if (tokens * size > PARALLEL_THRESHOLD)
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
            store(out, row + i, size - i, bf16, x * load(norm_weight, i, size - i, false));
        }
    }
}

// Computes out [T, size] from gate_up [T, 2 size]. SiLU and GELU are both written as the gate times a sigmoid.
void act_and_mul(void *out, const void *gate_up, long tokens, long size, bool gelu, bool bf16, long threads) {
#pragma omp parallel for num_threads(threads) if (2 * tokens * size > PARALLEL_THRESHOLD)
    for (long token = 0; token < tokens; token++)
        for (long i = 0; i < size; i += LANES) {
            vec gate = load(gate_up, 2 * token * size + i, size - i, bf16);
            vec up = load(gate_up, (2 * token + 1) * size + i, size - i, bf16);
            vec x = gate;
            if (gelu) x *= 1.59576912f + 0.07135482f * gate * gate;
            vec small = exp_negative(blend(x < 0, x, -x));  // the exponent is never positive, so it cannot overflow
            store(out, token * size + i, size - i, bf16, gate * up * blend(gate < 0, small, splat(1)) / (1 + small));
        }
}

INLINE float head_inverse_rms(const void *qkv, long from, long size, float eps, bool bf16) {
    vec squares = {0};
    for (long i = 0; i < size; i += LANES) {
        vec x = load(qkv, from + i, size - i, bf16);
        squares += x * x;
    }
    return inverse_rms(squares, size, eps);
}

// Applies QK-norm (unless `norm_weight` is null) and RoPE to one head, from qkv[from] to out[to].
INLINE void rotate(void *out, long to, const void *qkv, long from, const float *norm_weight, const float *cos,
                   const float *sin, long size, float eps, bool bf16) {
    float scale = norm_weight ? head_inverse_rms(qkv, from, size, eps, bf16) : 1;
    for (long half = size / 2, i = 0; i < half; i += LANES) {
        long left = half - i;
        vec a = load(qkv, from + i, left, bf16), b = load(qkv, from + half + i, left, bf16);
        if (norm_weight) {
            a *= scale * load(norm_weight, i, left, false);
            b *= scale * load(norm_weight, half + i, left, false);
        }
        vec c = load(cos, i, left, false), s = load(sin, i, left, false);
        store(out, to + i, left, bf16, a * c - b * s);
        store(out, to + half + i, left, bf16, b * c + a * s);
    }
}

// Applies an RMSNorm without weights to one head, from qkv[from] to out[to].
INLINE void normalize(void *out, long to, const void *qkv, long from, long size, float eps, bool bf16) {
    float scale = head_inverse_rms(qkv, from, size, eps, bf16);
    for (long i = 0; i < size; i += LANES)
        store(out, to + i, size - i, bf16, load(qkv, from + i, size - i, bf16) * scale);
}

// Rotates the queries in place, and writes the rotated keys and the values to their slots of one layer's cache.
void rotate_and_cache(void *qkv, void *keys, void *values, const float *q_norm, const float *k_norm,
                      const AttentionMetadata *meta, float eps, long threads) {
    bool bf16 = meta->bf16;
    long size = meta->size, q_width = meta->heads * size, bytes = bf16 ? 2 : 4;
    long kv_width = (meta->qkv_heads - meta->heads) / 2 * size;  // 0 if the row has only queries
#pragma omp parallel for num_threads(threads) if (meta->tokens * (q_width + 2 * kv_width) > PARALLEL_THRESHOLD)
    for (long token = 0; token < meta->tokens; token++) {
        long q = token * (q_width + 2 * kv_width), k = q + q_width, v = k + kv_width;
        long slot = meta->slots[token] * kv_width, angles = meta->rope_positions[token] * size / 2;
        const float *cos = meta->cos + angles, *sin = meta->sin + angles;
        for (long i = 0; i < q_width; i += size) rotate(qkv, q + i, qkv, q + i, q_norm, cos, sin, size, eps, bf16);
        for (long i = 0; i < kv_width; i += size) rotate(keys, slot + i, qkv, k + i, k_norm, cos, sin, size, eps, bf16);
        if (meta->v_norm)
            for (long i = 0; i < kv_width; i += size) normalize(values, slot + i, qkv, v + i, size, eps, bf16);
        else
            memcpy((char *)values + slot * bytes, (char *)qkv + v * bytes, kv_width * bytes);
    }
}
