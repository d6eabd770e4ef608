// The kernels of dispatch_combine_perf. crates/loops/src/tokens.rs describes the structs, and has
// the same four steps for host memory.
//
// No thread waits for another. Each step's output is read by the next kernel in the stream.

using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 THREADS = 512;
constexpr u32 WARP = 32;
constexpr u32 COUNT_WORDS = 32;
constexpr u32 NOWHERE = ~0U;
// Vectors that a thread loads before it stores any.
constexpr u32 COPIED = 8;
constexpr u32 SUMMED = 4;

struct Place {
    u32 bucket, slot;
};

struct Target {
    char *rows;
    u32 *count;
};

struct Rows {
    const char *start;
    const u32 *counts;
    Place *places;
    u64 region_bytes;
    u32 regions, capacity, row_bytes, topk;
};

struct Buckets {
    const Target *table;
    u32 *counts;
    u32 *starts;
    u32 number, room;
};

struct Route {
    Rows rows;
    Buckets buckets;
    u32 ids_at, first_expert, experts_each;
};

struct Arrange {
    Buckets buckets;
    u32 alignment;
};

struct FanOut {
    Rows rows;
    Buckets buckets;
};

struct Fold {
    Rows rows;
    Buckets buckets;
    const Target *targets;
    const char *bias;
    u64 bias_stride;
    u32 biases, value_bytes;
};

// Rows are read once, and may be in a peer's memory, so they bypass the L1 cache. The CPU
// simulation defines its own versions, which check the address.
#ifdef __CUDA_ARCH__
__device__ __forceinline__ uint4 load(const uint4 *from) { return __ldcg(from); }
__device__ __forceinline__ void store(uint4 *to, uint4 value) { __stcg(to, value); }
#endif

__device__ __forceinline__ u32 thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ __forceinline__ Place *places_of(const Rows &rows, u32 region, u32 slot) {
    return rows.places + (u64(region) * rows.capacity + slot) * rows.topk;
}

__device__ __forceinline__ const char *row_of(const Rows &rows, u32 region, u32 slot) {
    return rows.start + region * rows.region_bytes + u64(slot) * rows.row_bytes;
}

// Returns null if there is no place, or if corrupt ids have put it out of range.
__device__ __forceinline__ uint4 *find(const Buckets &buckets, Place place, u32 row_bytes) {
    if (place.bucket == NOWHERE) {
        return nullptr;
    }
    const u32 slot = place.slot + (buckets.starts != nullptr ? buckets.starts[place.bucket] : 0);
    char *row = buckets.table[place.bucket].rows + u64(slot) * row_bytes;
    return slot < buckets.room ? reinterpret_cast<uint4 *>(row) : nullptr;
}

// A warp takes a piece of a row. Regions take turns, so that all peers are written at once.
template <u32 VECTORS, typename Work>
__device__ __forceinline__ void each_piece(const Rows &rows, Work work) {
    const u32 pieces = (rows.row_bytes / 16 + VECTORS * WARP - 1) / (VECTORS * WARP);
    const u32 items = rows.capacity * rows.regions * pieces;
    for (u32 item = thread_number() / WARP; item < items; item += gridDim.x * blockDim.x / WARP) {
        const u32 row = item / pieces;
        const u32 region = row % rows.regions;
        const u32 slot = row / rows.regions;
        if (slot < rows.counts[u64(region) * COUNT_WORDS]) {
            work(region, slot, item % pieces * VECTORS * WARP + threadIdx.x % WARP);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) route(Route job) {
    const Rows &rows = job.rows;
    const u32 items = rows.capacity * rows.regions * rows.topk;
    for (u32 item = thread_number(); item < items; item += gridDim.x * blockDim.x) {
        const u32 choice = item % rows.topk;
        const u32 region = item / rows.topk / rows.capacity;
        const u32 slot = item / rows.topk % rows.capacity;
        if (slot >= rows.counts[u64(region) * COUNT_WORDS]) {
            continue;
        }
        const u32 *ids = reinterpret_cast<const u32 *>(row_of(rows, region, slot) + job.ids_at);
        // An unused choice, or an expert below the first, wraps to a bucket far beyond the last.
        const u32 bucket = (ids[choice] - job.first_expert) / job.experts_each;
        bool is_last = bucket < job.buckets.number;
        for (u32 later = choice + 1; later < rows.topk; later++) {
            is_last = is_last && (ids[later] - job.first_expert) / job.experts_each != bucket;
        }
        Place place = {NOWHERE, 0};
        if (is_last) {
            place = {bucket, atomicAdd(job.buckets.counts + u64(bucket) * COUNT_WORDS, 1U)};
        }
        places_of(rows, region, slot)[choice] = place;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) arrange(Arrange job) {
    const Buckets &buckets = job.buckets;
    for (u32 bucket = thread_number(); bucket < buckets.number; bucket += gridDim.x * blockDim.x) {
        u32 units = 0;
        for (u32 earlier = 0; earlier < bucket; earlier++) {
            const u32 count = buckets.counts[u64(earlier) * COUNT_WORDS];
            units += (count + job.alignment - 1) / job.alignment;
        }
        buckets.starts[bucket] = units * job.alignment;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) fan_out(FanOut job) {
    const Rows &rows = job.rows;
    const Buckets &buckets = job.buckets;
    for (u32 bucket = thread_number(); bucket < buckets.number; bucket += gridDim.x * blockDim.x) {
        if (u32 *count = buckets.table[bucket].count) {
            *count = buckets.counts[u64(bucket) * COUNT_WORDS];
        }
    }
    const u32 vectors = rows.row_bytes / 16;
    each_piece<COPIED>(rows, [&](u32 region, u32 slot, u32 first) {
        const auto *from = reinterpret_cast<const uint4 *>(row_of(rows, region, slot)) + first;
        uint4 held[COPIED] = {};
#pragma unroll
        for (u32 i = 0; i < COPIED; i++) {
            if (first + i * WARP < vectors) {
                held[i] = load(from + u64(i) * WARP);
            }
        }
        const Place *places = places_of(rows, region, slot);
#pragma unroll 1
        for (u32 choice = 0; choice < rows.topk; choice++) {
            uint4 *to = find(buckets, places[choice], rows.row_bytes);
#pragma unroll
            for (u32 i = 0; i < COPIED; i++) {
                if (to != nullptr && first + i * WARP < vectors) {
                    store(to + first + u64(i) * WARP, held[i]);
                }
            }
        }
    });
}

// The sums of one word: two BF16 values, or in `high` alone, a weight.
struct Sum {
    float low, high;

    __device__ __forceinline__ void add(u32 word, bool is_weight) {
        low += __uint_as_float(word << 16);
        high += __uint_as_float(is_weight ? word : word & 0xffff0000U);
    }

    // To the nearest, ties to even. No sum is a NaN.
    __device__ __forceinline__ static u32 rounded(float value) {
        const u32 bits = __float_as_uint(value);
        return (bits + 0x7fffU + (bits >> 16 & 1)) & 0xffff0000U;
    }

    [[nodiscard]] __device__ __forceinline__ u32 word(bool is_weight) const {
        return is_weight ? __float_as_uint(high) : rounded(high) | rounded(low) >> 16;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) fold(Fold job) {
    const Rows &rows = job.rows;
    const u32 vectors = rows.row_bytes / 16;
    const u32 values = job.value_bytes / 16;
    each_piece<SUMMED>(rows, [&](u32 region, u32 slot, u32 first) {
        const u64 offset = u64(slot) * rows.row_bytes;
        const Place *places = places_of(rows, region, slot);
        Sum sums[SUMMED][4] = {};
#pragma unroll 1
        for (u32 term = 0; term < job.biases + rows.topk; term++) {
            const uint4 *from =
                term < job.biases
                    ? reinterpret_cast<const uint4 *>(job.bias + term * job.bias_stride + offset)
                    : find(job.buckets, places[term - job.biases], rows.row_bytes);
            if (from == nullptr) {
                continue;
            }
            uint4 held[SUMMED] = {};
#pragma unroll
            for (u32 i = 0; i < SUMMED; i++) {
                if (first + i * WARP < vectors) {
                    held[i] = load(from + first + u64(i) * WARP);
                }
            }
#pragma unroll
            for (u32 i = 0; i < SUMMED; i++) {
                const bool is_weight = first + i * WARP >= values;
                sums[i][0].add(held[i].x, is_weight);
                sums[i][1].add(held[i].y, is_weight);
                sums[i][2].add(held[i].z, is_weight);
                sums[i][3].add(held[i].w, is_weight);
            }
        }
        uint4 *to = reinterpret_cast<uint4 *>(job.targets[region].rows + offset) + first;
#pragma unroll
        for (u32 i = 0; i < SUMMED; i++) {
            const bool is_weight = first + i * WARP >= values;
            if (first + i * WARP < vectors) {
                store(to + u64(i) * WARP, {sums[i][0].word(is_weight), sums[i][1].word(is_weight),
                                           sums[i][2].word(is_weight), sums[i][3].word(is_weight)});
            }
        }
    });
}
