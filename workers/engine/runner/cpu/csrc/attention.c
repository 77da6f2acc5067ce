// Shared-prefix attention that reads the paged KV cache in place. Shapes are defined in models/interface.py.
//
// A tile is a run of a step's tokens, and a range of positions that have the same slots for all of them. For each KV
// head it reads that range once, a block at a time with online softmax, and writes a partial result for each query. A
// query's partial results are then merged by their log-sum-exp.
#include "attention_metadata.h"
#include "vector.h"

#define BLOCK 64  // keys in one step of the online softmax
// A register tile is STRIP vectors of queries by HEIGHT keys or value dimensions. Its twelve accumulators fit in
// sixteen registers.
#define STRIP 3
#define HEIGHT 4
#define LOWEST -3e38f  // the running maximum before any key; unlike infinity it can be subtracted from itself

// One tile for one KV head. Query j is head j % group of the tile's token j / group.
typedef struct {
    const AttentionMetadata *meta;
    const void *qkv, *keys, *values;
    Tile tile;
    long kv_head, group, queries;
    long width;            // vectors in a head
    const int32_t *slots;  // by position
} Job;

INLINE long head_of(const Job *job, long query) { return job->kv_head * job->group + query % job->group; }
INLINE long part_of(const Job *job, long query) {
    return (job->tile.part + query / job->group) * job->meta->heads + head_of(job, query);
}
INLINE int32_t position_of(const Job *job, long query) {
    return job->meta->positions[job->tile.first + query / job->group];
}

INLINE void read_query(vec *out, const Job *job, long query) {
    const AttentionMetadata *m = job->meta;
    long at = ((job->tile.first + query / job->group) * m->qkv_heads + head_of(job, query)) * m->size;
    float scale = m->scale;
    for (long i = 0; i < job->width; i++) out[i] = load(job->qkv, at + i * LANES, m->size - i * LANES, m->bf16) * scale;
}

// softcap * tanh(scores / softcap)
INLINE vec softcapped(vec scores, float softcap) {
    vec small = exp_negative(blend(scores < 0, scores, -scores) * (2 / softcap));
    vec size = softcap * (1 - small) / (1 + small);
    return blend(scores < 0, -size, size);
}

// Points `rows` at up to `most` keys or values from position `start`, as whole float32 vectors. The last is repeated up
// to a multiple of HEIGHT. If the cache has another type or a ragged size, they are converted into `spare` [most,
// width].
INLINE void read_rows(const vec **rows, vec *restrict spare, const void *cache, const Job *job, long start, long most) {
    long size = job->meta->size, width = job->width, stride = job->meta->kv_heads * size;
    long count = min_long(job->tile.stop - start, most);
    bool bf16 = job->meta->bf16, converts = bf16 || size % LANES;
    for (long key = 0; key < count; key++, spare += width) {
        long at = job->slots[start + key] * stride + job->kv_head * size;
        rows[key] = converts ? spare : (const vec *)((const float *)cache + at);
        for (long i = 0; converts && i < width; i++) spare[i] = load(cache, at + i * LANES, size - i * LANES, bf16);
    }
    for (long key = count; key % HEIGHT; key++) rows[key] = rows[count - 1];
}

// Slots are scattered, so the hardware cannot predict the next rows. They are prefetched between the arithmetic, HEIGHT
// at a time, since a larger burst would stall.
INLINE void prefetch(const void *cache, const Job *job, long start) {
    long bytes = job->meta->size * (job->meta->bf16 ? 2 : 4);
    for (long position = start; position < min_long(start + HEIGHT, job->tile.stop); position++) {
        const char *head = (const char *)cache + (job->slots[position] * job->meta->kv_heads + job->kv_head) * bytes;
        for (long line = 0; line < bytes; line += 64) __builtin_prefetch(head + line, 0, 2);
    }
}

INLINE void prefetch_both(const Job *job, long start) {
    prefetch(job->keys, job, start), prefetch(job->values, job, start);
}

// The kernel for few queries, such as a sequence's unshared tokens: it vectorizes along the head dimension. It is
// memory-bound, so every query uses a whole row while that row is loaded. Rows are far apart, and evict each other from
// the CPU's cache.
static void attend_few(const Job *job) {
    long width = job->width, queries = job->queries, size = job->meta->size;
    vec q[queries][width], out[queries][width], spare[HEIGHT * width], sums[queries], scores[queries][BLOCK / LANES];
    const vec *k[HEIGHT], *v[HEIGHT];
    float tops[queries];
    prefetch_both(job, job->tile.start);
    memset(out, 0, sizeof out), memset(scores, 0, sizeof scores);
    for (long j = 0; j < queries; j++) read_query(q[j], job, j), tops[j] = LOWEST, sums[j] = splat(0);

    for (long start = job->tile.start; start < job->tile.stop; start += BLOCK) {
        long count = min_long(job->tile.stop - start, BLOCK);
        for (long key = 0; key < count; key += HEIGHT) {
            prefetch_both(job, start + key + HEIGHT);
            read_rows(k, spare, job->keys, job, start + key, HEIGHT);
            for (long j = 0; j < queries; j++) {
                vec dots[HEIGHT] = {0};
                for (long i = 0; i < width; i++)
                    UNROLL for (int h = 0; h < HEIGHT; h++) dots[h] += q[j][i] * k[h][i];
                UNROLL for (int h = 0; h < HEIGHT; h++) ((float *)scores[j])[key + h] = sum_lanes(dots[h]);
            }
        }
        for (long j = 0; j < queries; j++) {
            int32_t seen = min_long(position_of(job, j) + 1 - start, count);
            vec *score = scores[j], best = splat(tops[j]);
            for (int32_t i = 0; i * LANES < count; i++) {
                if (job->meta->softcap) score[i] = softcapped(score[i], job->meta->softcap);
                score[i] = blend(lane_numbers() + i * LANES < seen, score[i], splat(-INFINITY));
                best = max_vec(best, score[i]);
            }
            float top = max_lane(best);
            vec decay = exp_negative(splat(tops[j] - top));
            tops[j] = top, sums[j] *= decay;
            for (long i = 0; i * LANES < count; i++) sums[j] += score[i] = exp_negative(score[i] - top);
            for (long i = 0; i < width; i++) out[j][i] *= decay;
        }
        for (long key = 0; key < count; key += HEIGHT) {
            read_rows(v, spare, job->values, job, start + key, HEIGHT);
            for (long j = 0; j < queries; j++) {
                vec shares[HEIGHT];
                UNROLL for (int h = 0; h < HEIGHT; h++) shares[h] = splat(((float *)scores[j])[key + h]);
                for (long i = 0; i < width; i++) {
                    vec mix = out[j][i];
                    UNROLL for (int h = 0; h < HEIGHT; h++) mix += shares[h] * v[h][i];
                    out[j][i] = mix;
                }
            }
        }
    }
    for (long j = 0; j < queries; j++) {
        long part = part_of(job, j);
        float sum = sum_lanes(sums[j]);
        job->meta->log_sums[part] = tops[j] + logf(sum);
        for (long i = 0; i < width; i++)
            store(job->meta->partials, part * size + i * LANES, size - i * LANES, false, out[j][i] * (1 / sum));
    }
}

// The kernel for many queries gives each query a SIMD lane. Both matmuls are then scalars times vectors, and need no
// horizontal sums. A Strip is the online-softmax state of STRIP vectors of queries.
typedef struct {
    vec top[STRIP], sum[STRIP];
    ivec last[STRIP];  // the last position that each query sees
    vec (*q)[STRIP], (*out)[STRIP];  // [D]
    bool prefetches_keys, prefetches_values;
} Strip;

// sums += element d of `row` times vectors
INLINE void accumulate(vec sums[STRIP], const vec *row, long d, const vec vectors[STRIP], const int used) {
    UNROLL for (int s = 0; s < used; s++) sums[s] += ((const float *)row)[d] * vectors[s];
}

INLINE void attend_strip(const Job *job, Strip *strip, const vec **k, const vec **v, int32_t start, const int used) {
    long size = job->meta->size, count = min_long(job->tile.stop - start, BLOCK);
    vec scores[BLOCK][STRIP], decay[STRIP];
    for (long key = 0; key < count; key += HEIGHT) {
        if (strip->prefetches_keys) prefetch(job->keys, job, start + BLOCK + key);
        if (strip->prefetches_values) prefetch(job->values, job, start + BLOCK + key);
        vec dots[HEIGHT][STRIP] = {0};
        _Pragma("GCC unroll 2") for (long d = 0; d < size; d++)
            UNROLL for (int h = 0; h < HEIGHT; h++) accumulate(dots[h], k[key + h], d, strip->q[d], used);
        UNROLL for (int h = 0; h < HEIGHT; h++)
            UNROLL for (int s = 0; s < used; s++) scores[key + h][s] = dots[h][s];
    }
    for (long key = 0; job->meta->softcap && key < count; key++)
        UNROLL for (int s = 0; s < used; s++) scores[key][s] = softcapped(scores[key][s], job->meta->softcap);
    bool diagonal = start + count - 1 > position_of(job, 0);  // if not, every query sees the whole block
    for (int32_t key = 0; diagonal && key < count; key++)
        UNROLL for (int s = 0; s < used; s++)
            scores[key][s] = blend(start + key > strip->last[s], splat(-INFINITY), scores[key][s]);
    vec top[STRIP], sum[STRIP];
    UNROLL for (int s = 0; s < used; s++) top[s] = strip->top[s];
    for (long key = 0; key < count; key++)
        UNROLL for (int s = 0; s < used; s++) top[s] = max_vec(top[s], scores[key][s]);
    UNROLL for (int s = 0; s < used; s++) {
        decay[s] = exp_negative(strip->top[s] - top[s]);
        sum[s] = strip->sum[s] * decay[s];
    }
    for (long key = 0; key < count; key++)
        UNROLL for (int s = 0; s < used; s++) sum[s] += scores[key][s] = exp_negative(scores[key][s] - top[s]);
    UNROLL for (int s = 0; s < used; s++) strip->top[s] = top[s], strip->sum[s] = sum[s];
    for (long d = 0; d < size; d += HEIGHT) {
        vec mix[HEIGHT][STRIP];
        UNROLL for (int h = 0; h < HEIGHT; h++)
            UNROLL for (int s = 0; s < used; s++) mix[h][s] = strip->out[d + h][s] * decay[s];
        _Pragma("GCC unroll 2") for (long key = 0; key < count; key++)
            UNROLL for (int h = 0; h < HEIGHT; h++) accumulate(mix[h], v[key], d + h, scores[key], used);
        UNROLL for (int h = 0; h < HEIGHT; h++)
            UNROLL for (int s = 0; s < used; s++) strip->out[d + h][s] = mix[h][s];
    }
}

static void attend_many(const Job *job) {
    long width = job->width, stride = width * LANES, size = job->meta->size;
    long vectors = ceil_div(job->queries, LANES), count = ceil_div(vectors, STRIP);
    vec q[count][stride][STRIP], out[count][stride][STRIP], spare[2][BLOCK * width];
    const vec *k[BLOCK], *v[BLOCK];
    Strip strips[count];
    memset(q, 0, sizeof q), memset(out, 0, sizeof out);
    for (long i = 0; i < count; i++) {
        strips[i] = (Strip){.q = q[i], .out = out[i], .prefetches_keys = i == 0, .prefetches_values = i == count - 1};
        for (int s = 0; s < STRIP; s++) strips[i].top[s] = splat(LOWEST);
    }
    for (long j = 0; j < job->queries; j++) {
        long i = j / LANES / STRIP, s = j / LANES % STRIP, lane = j % LANES;
        read_query(spare[0], job, j);
        for (long d = 0; d < size; d++) ((float *)&q[i][d][s])[lane] = ((float *)spare[0])[d];
        strips[i].last[s][lane] = position_of(job, j);
    }

    for (long start = job->tile.start; start < job->tile.stop; start += BLOCK) {
        read_rows(k, spare[0], job->keys, job, start, BLOCK);
        read_rows(v, spare[1], job->values, job, start, BLOCK);
        // Each case is inlined with a constant width, so that the accumulators stay in registers.
        for (long i = 0; i < count; i++) switch (vectors - i * STRIP) {
            case 1: attend_strip(job, strips + i, k, v, start, 1); break;
            case 2: attend_strip(job, strips + i, k, v, start, 2); break;
            default: attend_strip(job, strips + i, k, v, start, STRIP);
        }
    }
    for (long j = 0; j < job->queries; j++) {
        long i = j / LANES / STRIP, s = j / LANES % STRIP, lane = j % LANES, part = part_of(job, j);
        float sum = strips[i].sum[s][lane], scale = 1 / sum;
        job->meta->log_sums[part] = strips[i].top[s][lane] + logf(sum);
        for (long d = 0; d < size; d++) job->meta->partials[part * size + d] = ((float *)&out[i][d][s])[lane] * scale;
    }
}

// Merges the partial results of one token and head by their log-sum-exp. The sink is a part with no values.
static void merge(void *out, const float *sinks, const AttentionMetadata *m, long token, long head) {
    const int32_t *parts = m->parts + m->bounds[token];
    long count = m->bounds[token + 1] - m->bounds[token], size = m->size;
    float shares[count], top = LOWEST, sum = 0;
    for (long p = 0; p < count; p++) {
        shares[p] = m->log_sums[parts[p] * m->heads + head];
        top = shares[p] > top ? shares[p] : top;
    }
    for (long p = 0; p < count; p++) sum += shares[p] = expf(shares[p] - top);
    if (sinks) sum += expf(sinks[head] - top);  // if this overflows, the output is rightly 0
    for (long i = 0; i < size; i += LANES) {
        vec mix = {0};
        for (long p = 0; p < count; p++)
            mix += shares[p] * load(m->partials, (parts[p] * m->heads + head) * size + i, size - i, false);
        store(out, (token * m->heads + head) * size + i, size - i, m->bf16, mix * (1 / sum));
    }
}

INLINE Job job_at(long index, const void *qkv, const void *keys, const void *values, const AttentionMetadata *meta) {
    Tile tile = meta->tiles[index / meta->kv_heads];
    long group = meta->heads / meta->kv_heads, width = ceil_div(meta->size, LANES);
    const int32_t *slots = meta->table + meta->rows[tile.first] * meta->context;
    return (Job){meta, qkv, keys, values, tile, index % meta->kv_heads, group, tile.size * group, width, slots};
}

// Computes out [T, H D] for the rotated queries in `qkv`, against one layer's cache. `sinks` is [H] or null.
void attend(void *out, const void *qkv, const void *keys, const void *values, const float *sinks,
            const AttentionMetadata *meta, long threads) {
    long jobs = meta->tile_count * meta->kv_heads;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic) nowait
        for (long index = 0; index < jobs; index++) {
            Job job = job_at(index, qkv, keys, values, meta);
            if (job.queries > LANES) attend_many(&job);
        }
        // These jobs are memory-bound and a token's heads are adjacent, so each thread takes a run of them. They come
        // last because they are small, which balances the threads.
#pragma omp for schedule(guided)
        for (long index = 0; index < jobs; index++) {
            Job job = job_at(index, qkv, keys, values, meta);
            if (job.queries <= LANES) attend_few(&job);
        }
#pragma omp for nowait
        for (long token = 0; token < meta->attending; token++)
            for (long head = 0; head < meta->heads; head++) merge(out, sinks, meta, token, head);
    }
}
