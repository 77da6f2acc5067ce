// A step's attention metadata, shared by all layers with the same AttentionSpec. attention_plan.py fills it in, and
// must list the fields in the same order. Shapes are defined in models/interface.py.
#pragma once

#include <stdint.h>

// `size` tokens from `first` attend to positions `start` to `stop`. Their partial results go to the indices from
// `part`.
typedef struct { int32_t first, size, start, stop, part; } Tile;

typedef struct {
    const Tile *tiles;
    const int32_t *table;                    // [rows, context] of slots
    const int32_t *rows, *positions, *slots;  // [T]
    const int32_t *parts, *bounds;           // token t's partial results are parts[bounds[t] : bounds[t + 1]]
    const int32_t *rope_positions;           // [T] rows of cos and sin
    const float *cos, *sin;                  // [context, D / 2]
    float *partials, *log_sums;              // [parts, H, D] and [parts, H]
    long tile_count, tokens;
    long attending;  // the tiles cover this many tokens, from the first
    long context, heads, kv_heads, size;  // `size` is D
    long qkv_heads;  // in a row of qkv: H + 2 KV, or H in a layer that shares another's cache
    long v_norm, bf16;
    float scale, softcap;  // of the scores; a softcap of 0 means none
} AttentionMetadata;
