// The method and the random numbers of portable/sampling.py, a row at a time so that it stays in the cache.
#include "vector.h"

#define NOT_FINITE -1  // as in choice.py
#define RUN 256        // tokens whose weights are summed together, so that a draw walks few sums

static uint64_t mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

// In (0, 1].
static double uniform(uint64_t seed, uint64_t position, uint64_t attempt) {
    return ((mix(mix(seed) + (position << 20) + attempt) >> 40) + 1) * 0x1p-24;
}

// Zeroes the weights up to `limit`, and returns the sum of the rest, and in `sums` that of each run.
static double keep_above(float limit, float *weights, float *sums, long vocab) {
    double total = 0;
    for (long start = 0; start < vocab; start += RUN) {
        vec sum = {0};
        for (long i = start; i < least(start + RUN, vocab); i += LANES) {
            vec x = load(weights, i, vocab - i, false);
            x = choose(x > limit, x, splat(0));
            store(weights, i, vocab - i, false, x);
            sum += x;
        }
        total += sums[start / RUN] = sum_lanes(sum);
    }
    return total;
}

// The first index at which the running sum reaches `*target`, which becomes what is left for that index. If rounding
// keeps the sum short, it is the last index that has any weight.
static long walk(const float *weights, long count, double *target) {
    long found = 0;
    double left = *target;
    for (long i = 0; i < count && left > 0; i++)
        if (weights[i] > 0) found = i, *target = left, left -= weights[i];
    return found;
}

static int32_t draw(const void *logits, float *weights, long vocab, float floor, const float *shaping, int64_t seed,
                    int32_t position, bool bf16) {
    float temperature = shaping[0], top_p = shaping[1], min_p = shaping[2];
    vec best = splat(-INFINITY);
    ivec broken = {0};
    for (long i = 0; i < vocab; i += LANES) {
        vec x = load(logits, i, vocab - i, bf16);
        store(weights, i, vocab - i, false, x);
        if (vocab - i < LANES) x = choose(lane_numbers() < (int32_t)(vocab - i), x, best);
        best = larger(best, x), broken |= x != x;
    }
    float top = largest_lane(best);
    if (!isfinite(top) || sum_lanes(choose(broken, splat(1), splat(0)))) return NOT_FINITE;
    if (temperature == 0)
        for (long token = 0;; token++)
            if (weights[token] == top) return token;

    for (long i = 0; i < vocab; i += LANES) {  // the likeliest gets 1
        vec x = load(weights, i, vocab - i, false);
        store(weights, i, vocab - i, false, choose(x < floor, splat(0), exp_negative((x - top) / temperature)));
    }
    long runs = ceil_div(vocab, RUN);
    float sums[runs];
    double total = keep_above(0, weights, sums, vocab), nucleus = top_p * total;
    for (long attempt = 0;; attempt++) {
        double target = total * uniform(seed, position, attempt);
        long start = walk(sums, runs, &target) * RUN;
        long token = start + walk(weights + start, least(RUN, vocab - start), &target);
        float weight = weights[token];
        if (weight >= 1 || (weight >= min_p && top_p >= 1)) return token;
        total = keep_above(weight, weights, sums, vocab);
        if (weight >= min_p && total < nucleus) return token;
    }
}

static void replace_least(float *heap, long size, float x) {
    long at = 0;
    for (long child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (heap[child] >= x) break;
        heap[at] = heap[child];
    }
    heap[at] = x;
}

// `heaps` [B, k] begin as minus infinity, and end with the k highest of each row of logits [B, V], the least first.
void highest(float *heaps, const void *logits, long rows, long vocab, long k, bool bf16, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) {
        float *heap = heaps + row * k;
        for (long i = 0; i < vocab; i += LANES) {
            vec x = load(logits, row * vocab + i, vocab - i, bf16);
            if (!sum_lanes(choose(x > heap[0], splat(1), splat(0)))) continue;  // as nearly all do
            for (long lane = 0; lane < least(LANES, vocab - i); lane++)
                if (x[lane] > heap[0]) replace_least(heap, k, x[lane]);
        }
    }
}

// tokens [B] from logits [B, V]. `floors` may be null, `shaping` is [B, 3], and `scratch` is [threads, V].
void sample(int32_t *tokens, const void *logits, const float *floors, const float *shaping, const int64_t *seeds,
            const int32_t *positions, float *scratch, long rows, long vocab, bool bf16, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long thread = 0; thread < threads; thread++)
        for (long row = thread; row < rows; row += threads)
            tokens[row] = draw((const char *)logits + row * vocab * (bf16 ? 2 : 4), scratch + thread * vocab, vocab,
                               floors ? floors[row] : -INFINITY, shaping + 3 * row, seeds[row], positions[row], bf16);
}
