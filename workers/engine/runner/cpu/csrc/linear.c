// A GEMM for bfloat16 weights that accumulates in float32. bindings.py packs the weights.
//
// The weight is split into panels of 2 * LANES outputs. A panel has one vector of 32-bit words for each input.
//
// For float32 activations, a word's low half is the weight for one of the first LANES outputs, and its high half is for
// one of the others. A shift and a mask then turn one load into two float32 vectors.
//
// For bfloat16 activations, a word holds one output's weights for a pair of inputs, and each pair has two vectors.
#include "vector.h"

#if LANES == 16
#define MAX_ROWS 8  // a wide model's rows map to the same L1 set, so more would evict each other
#else
#define MAX_ROWS 6  // two accumulators for each row, and four other registers, make sixteen
#endif
#define GROUP_ROWS 96  // rows of x that stay in the CPU's cache while the whole weight streams past

long lanes(void) { return LANES; }

typedef struct {
    const void *x, *bias;
    void *out;
    const uvec *panel;
    long inputs, outputs, column;
    const char *ahead;  // the part of the next panel to prefetch, at `pace` bytes for each input
    long pace;
} Block;

INLINE void multiply(Block b, const int rows, const bool bf16) {
    long left = b.outputs - b.column;
    vec low[MAX_ROWS], high[MAX_ROWS];
    UNROLL for (int row = 0; row < rows; row++) low[row] = high[row] = splat(0);
    if (bf16) {
        for (long i = 0; i < b.inputs; i += 2) {
            __builtin_prefetch(b.ahead + i * b.pace, 0, 2), __builtin_prefetch(b.ahead + (i + 1) * b.pace, 0, 2);
            UNROLL for (int row = 0; row < rows; row++) {
                uvec x = splat_pair(b.x, row * b.inputs + i);
                low[row] = add_pairs(low[row], x, b.panel[i]);
                high[row] = add_pairs(high[row], x, b.panel[i + 1]);
            }
        }
    } else {
        _Pragma("GCC unroll 2") for (long i = 0; i < b.inputs; i++) {
            __builtin_prefetch(b.ahead + i * b.pace, 0, 2);
            vec first = low_halves(b.panel[i]), second = high_halves(b.panel[i]);
            UNROLL for (int row = 0; row < rows; row++) {
                vec x = splat(((const float *)b.x)[row * b.inputs + i]);
                low[row] += x * first;
                high[row] += x * second;
            }
        }
    }
    vec sums[MAX_ROWS][2];
    UNROLL for (int row = 0; row < rows; row++) sums[row][0] = low[row], sums[row][1] = high[row];
    for (long half = 0, at = 0; half < 2 && at < left; half++, at += LANES) {
        vec bias = b.bias ? load(b.bias, b.column + at, left - at, bf16) : splat(0);
        for (int row = 0; row < rows; row++)
            store(b.out, row * b.outputs + b.column + at, left - at, bf16, sums[row][half] + bias);
    }
}

// Each row count and type gets its own inlined copy, so that the accumulators stay in registers.
static __attribute__((noinline)) void multiply_rows(const Block *block, int rows, bool bf16) {
#define CASE(n) case n: bf16 ? multiply(*block, n, true) : multiply(*block, n, false); break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if MAX_ROWS == 8
        CASE(7) CASE(8)
#endif
    }
}

// out [rows, outputs] = x [rows, inputs] times the weight, plus `bias` unless it is null.
void product(void *out, const void *x, const uvec *panels, const void *bias, long rows, long inputs, long outputs,
             bool bf16, long threads) {
    long groups = ceil_div(rows, GROUP_ROWS), count = ceil_div(outputs, 2 * LANES), bytes = bf16 ? 2 : 4;
#pragma omp parallel num_threads(threads)
    for (long group = 0; group < groups; group++) {
        long first = rows * group / groups, size = rows * (group + 1) / groups - first;
        long blocks = ceil_div(size, MAX_ROWS), pace = ceil_div(sizeof(uvec), blocks);
#pragma omp for schedule(guided) nowait
        for (long index = 0; index < count; index++) {
            const uvec *panel = panels + index * inputs;
            for (long block = 0, row = first; block < blocks; block++) {
                // The rows are spread evenly, since a block with few rows leaves the FMA units idle.
                int height = size / blocks + (block < size % blocks);
                const char *ahead = (const char *)(panel + inputs) + block * inputs * sizeof(uvec) / blocks;
                Block b = {(const char *)x + row * inputs * bytes, bias, (char *)out + row * outputs * bytes,
                           panel, inputs, outputs, index * 2 * LANES, ahead, pace};
                multiply_rows(&b, height, bf16);
                row += height;
            }
        }
    }
}
