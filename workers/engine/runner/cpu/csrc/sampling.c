// Sampling with the method and the random numbers of reference/sampling.py. It does one row at a time, so that the row
// stays in the CPU's cache.
#include "vector.h"

#define NOT_FINITE -1  // as in sampling_batch.py
#define RUN 256        // tokens in a block; a draw walks the blocks' sums, and then one block

// The output function of SplitMix64.
static uint64_t mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

// A counter-based random number in (0, 1].
static double uniform(uint64_t seed, uint64_t position, uint64_t attempt) {
    return ((mix(mix(seed) + (position << 20) + attempt) >> 40) + 1) * 0x1p-24;
}

// Zeroes the weights that are at most `limit`. Returns the sum of the rest, and writes each block's sum to `sums`.
static double keep_above(float limit, float *weights, float *sums, long vocab) {
    double total = 0;
    for (long start = 0; start < vocab; start += RUN) {
        vec sum = {0};
        for (long i = start; i < min_long(start + RUN, vocab); i += LANES) {
            vec x = load(weights, i, vocab - i, false);
            x = blend(x > limit, x, splat(0));
            store(weights, i, vocab - i, false, x);
            sum += x;
        }
        total += sums[start / RUN] = sum_lanes(sum);
    }
    return total;
}

// The inverse CDF: returns the first index at which the running sum reaches `*target`, and reduces `*target` by the
// weights before it. If rounding keeps the sum short, it returns the last index with any weight.
static long walk(const float *weights, long count, double *target) {
    long found = 0;
    double left = *target;
    for (long i = 0; i < count && left > 0; i++)
        if (weights[i] > 0) found = i, *target = left, left -= weights[i];
    return found;
}

static int32_t draw(const void *logits, float *weights, long vocab, float threshold, const float *params,
                    int64_t seed, int32_t position, bool bf16) {
    float temperature = params[0], top_p = params[1], min_p = params[2];
    vec best = splat(-INFINITY);
    ivec broken = {0};
    for (long i = 0; i < vocab; i += LANES) {
        vec x = load(logits, i, vocab - i, bf16);
        store(weights, i, vocab - i, false, x);
        if (vocab - i < LANES) x = blend(lane_numbers() < (int32_t)(vocab - i), x, best);
        best = max_vec(best, x), broken |= x != x;
    }
    float top = max_lane(best);
    if (!isfinite(top) || sum_lanes(blend(broken, splat(1), splat(0)))) return NOT_FINITE;
    if (temperature == 0)
        for (long token = 0;; token++)
            if (weights[token] == top) return token;

    for (long i = 0; i < vocab; i += LANES) {  // unnormalized probabilities, in which the most likely token has 1
        vec x = load(weights, i, vocab - i, false);
        store(weights, i, vocab - i, false, blend(x < threshold, splat(0), exp_negative((x - top) / temperature)));
    }
    long runs = ceil_div(vocab, RUN);
    float sums[runs];
    double total = keep_above(0, weights, sums, vocab), nucleus = top_p * total;
    for (long attempt = 0;; attempt++) {
        double target = total * uniform(seed, position, attempt);
        long start = walk(sums, runs, &target) * RUN;
        long token = start + walk(weights + start, min_long(RUN, vocab - start), &target);
        float weight = weights[token];
        if (weight >= 1 || (weight >= min_p && top_p >= 1)) return token;
        total = keep_above(weight, weights, sums, vocab);
        if (weight >= min_p && total < nucleus) return token;
    }
}

// Replaces the root of a min-heap with x.
static void replace_least(float *heap, long size, float x) {
    long at = 0;
    for (long child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (heap[child] >= x) break;
        heap[at] = heap[child];
    }
    heap[at] = x;
}

// Finds the k highest of each row of logits [B, V]. The min-heaps [B, k] must start as minus infinity.
void top_k(float *heaps, const void *logits, long rows, long vocab, long k, bool bf16, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) {
        float *heap = heaps + row * k;
        for (long i = 0; i < vocab; i += LANES) {
            vec x = load(logits, row * vocab + i, vocab - i, bf16);
            if (!sum_lanes(blend(x > heap[0], splat(1), splat(0)))) continue;  // nearly every vector is skipped here
            for (long lane = 0; lane < min_long(LANES, vocab - i); lane++)
                if (x[lane] > heap[0]) replace_least(heap, k, x[lane]);
        }
    }
}

// Samples tokens [B] from logits [B, V]. `top_k_thresholds` may be null, `params` is [B, 3] (temperature, top-p and
// min-p), and `scratch` is [threads, V].
void sample(int32_t *tokens, const void *logits, const float *top_k_thresholds, const float *params,
            const int64_t *seeds, const int32_t *positions, float *scratch, long rows, long vocab, bool bf16,
            long threads) {
#pragma omp parallel for num_threads(threads)
    for (long thread = 0; thread < threads; thread++)
        for (long row = thread; row < rows; row += threads)
            tokens[row] = draw((const char *)logits + row * vocab * (bf16 ? 2 : 4), scratch + thread * vocab, vocab,
                               top_k_thresholds ? top_k_thresholds[row] : -INFINITY, params + 3 * row, seeds[row],
                               positions[row], bf16);
}
