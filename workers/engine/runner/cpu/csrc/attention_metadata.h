// What a step's attention has in common in all layers of one pattern. work.py fills it in. Shapes are as in network.py.
#pragma once

#include <stdint.h>

typedef struct { int32_t first, size, start, stop, part; } Tile;  // `part`: where its first token's result goes

typedef struct {
    const Tile *tiles;
    const int32_t *table;                    // [rows, context] of slots
    const int32_t *rows, *positions, *slots;  // [T]
    const int32_t *parts, *bounds;           // token t's partial results are parts[bounds[t] : bounds[t + 1]]
    const float *cos, *sin;                  // [context, D / 2]
    float *partials, *log_sums;              // [parts, H, D] and [parts, H]
    long tile_count, tokens;
    long attending;  // the tiles are for this many of the first tokens
    long context, heads, kv_heads, size, bf16;
    float scale, cap;  // of the scores; a cap of 0 is none
} Work;
