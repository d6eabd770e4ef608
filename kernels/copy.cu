// The kernels of memcpy_perf. A count is in 16-byte vectors.
//
// Loads and stores bypass the L1 cache. It is the only cache that holds a peer's memory, and a hit
// in it would be counted as a transfer.

using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 THREADS = 256;
constexpr u32 WARP = 32;
// With eight blocks resident, a multiprocessor has 128 KiB in flight.
constexpr u32 IN_FLIGHT = 4;

struct Gate {
    u32 open;
    u32 gave_up;
};

// Instructions that CUDA C has no intrinsic for. The CPU simulation defines its own versions.
#ifdef __CUDA_ARCH__
__device__ __forceinline__ u64 global_timer() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__device__ __forceinline__ void multicast_store(uint4 *to, uint4 value) {
    asm volatile("multimem.st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.x),
                 "r"(value.y), "r"(value.z), "r"(value.w)
                 : "memory");
}

__device__ __forceinline__ uint4 multicast_sum(const uint4 *from) {
    uint4 sum;
    asm volatile("multimem.ld_reduce.global.add.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(sum.x), "=r"(sum.y), "=r"(sum.z), "=r"(sum.w)
                 : "l"(from)
                 : "memory");
    return sum;
}

__device__ __forceinline__ u32 shared(const void *pointer) {
    return u32(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void barrier_init(u64 *barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                 "fence.proxy.async.shared::cta;" ::"r"(shared(barrier))
                 : "memory");
}

__device__ __forceinline__ void bulk_load(uint4 *stage, const uint4 *from, u32 bytes,
                                          u64 *barrier) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared(stage)),
                 "l"(from), "r"(bytes), "r"(shared(barrier))
                 : "memory");
}

__device__ __forceinline__ bool barrier_has_passed(u64 *barrier, u32 parity) {
    u32 passed;
    asm volatile("{ .reg .pred p;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
                 "selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(shared(barrier)), "r"(parity)
                 : "memory");
    return passed != 0;
}

// It returns once the staging buffer may be written again.
__device__ __forceinline__ void bulk_store(uint4 *to, const uint4 *stage, u32 bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
                 "cp.async.bulk.commit_group;\n"
                 "cp.async.bulk.wait_group.read 0;" ::"l"(to),
                 "r"(shared(stage)), "r"(bytes)
                 : "memory");
}
#endif

// A team of threads copies tiles that are contiguous, so that memory is walked in order. Each
// thread issues all its loads before its first store.
template <u32 TEAM, typename Access>
__device__ __forceinline__ void copy_tiles(uint4 *to, const uint4 *from, u64 count, u32 member) {
    constexpr u64 TILE = u64{TEAM} * IN_FLIGHT;
    for (u64 first = blockIdx.x * TILE + member; first < count; first += gridDim.x * TILE) {
        uint4 held[IN_FLIGHT];
#pragma unroll
        for (u64 i = 0; i < IN_FLIGHT; i++) {
            held[i] = Access::get(from + first + i * TEAM);
        }
#pragma unroll
        for (u64 i = 0; i < IN_FLIGHT; i++) {
            Access::put(to + first + i * TEAM, held[i]);
        }
    }
}

struct Plain {
    static __device__ __forceinline__ uint4 get(const uint4 *from) { return __ldcg(from); }
    static __device__ __forceinline__ void put(uint4 *to, uint4 value) { __stcg(to, value); }
};

// For all the copies: a block has THREADS threads, and the bytes are a multiple of 16 KiB.
extern "C" __global__ void __launch_bounds__(THREADS, 8)
    copy(uint4 *to, const uint4 *from, u64 count) {
    copy_tiles<THREADS, Plain>(to, from, count, threadIdx.x);
}

// Even warps copy the first half of `a` to `b`, and odd warps the second half of `b` to `a`.
extern "C" __global__ void __launch_bounds__(THREADS, 8)
    copy_both_ways(uint4 *b, uint4 *a, u64 count) {
    const u32 warp = threadIdx.x / WARP;
    const u32 member = warp / 2 * WARP + threadIdx.x % WARP;
    const u64 half = count / 2;
    const bool back = warp % 2 != 0;
    copy_tiles<THREADS / 2, Plain>(back ? a + half : b, back ? b + half : a, half, member);
}

// Word i becomes (i + 1) * step. Their sum has a closed form, and making them costs next to
// nothing.
extern "C" __global__ void __launch_bounds__(THREADS, 8)
    write_sequence(ulonglong2 *to, u64 step, u64 count) {
    constexpr u64 TILE = u64{THREADS} * IN_FLIGHT;
    for (u64 first = blockIdx.x * TILE + threadIdx.x; first < count; first += gridDim.x * TILE) {
#pragma unroll
        for (u64 i = 0; i < IN_FLIGHT; i++) {
            const u64 at = first + i * THREADS;
            const u64 low = (2 * at + 1) * step;
            __stcg(to + at, ulonglong2{low, low + step});
        }
    }
}

// Each thread writes the sum of the words that it has read, to prove that none was skipped.
extern "C" __global__ void __launch_bounds__(THREADS, 8)
    sum_words(u64 *sums, const ulonglong2 *from, u64 count) {
    constexpr u64 TILE = u64{THREADS} * IN_FLIGHT;
    u64 sum = 0;
    for (u64 first = blockIdx.x * TILE + threadIdx.x; first < count; first += gridDim.x * TILE) {
        ulonglong2 held[IN_FLIGHT];
#pragma unroll
        for (u64 i = 0; i < IN_FLIGHT; i++) {
            held[i] = __ldcg(from + first + i * THREADS);
        }
#pragma unroll
        for (const ulonglong2 &words : held) {
            sum += words.x + words.y;
        }
    }
    sums[blockIdx.x * THREADS + threadIdx.x] = sum;
}

// Keeps a stream waiting until the host has queued all the work.
extern "C" __global__ void hold(volatile Gate *gate, u64 patience_ns) {
    const u64 start = global_timer();
    while (gate->open == 0) {
        if (global_timer() - start > patience_ns) {
            gate->gave_up = 1;
            return;
        }
    }
}

// Pointer chase. Only one block of the grid runs it, so that each multiprocessor can be measured.
extern "C" __global__ void chase(const u64 *ring, u64 *last, u64 loads, u64 block) {
    if (blockIdx.x != block) {
        return;
    }
    for (u64 i = 0; i < loads; i++) {
        ring = reinterpret_cast<const u64 *>(__ldcg(ring)); // NOLINT(performance-no-int-to-ptr)
    }
    *last = reinterpret_cast<u64>(ring);
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
constexpr u32 BULK_BYTES = 16384;

struct Multicast : Plain {
    static __device__ __forceinline__ void put(uint4 *to, uint4 value) {
        multicast_store(to, value);
    }
};

struct Reduce : Plain {
    static __device__ __forceinline__ uint4 get(const uint4 *from) { return multicast_sum(from); }
};

extern "C" __global__ void __launch_bounds__(THREADS, 8)
    copy_multicast(uint4 *to, const uint4 *from, u64 count) {
    copy_tiles<THREADS, Multicast>(to, from, count, threadIdx.x);
}

// Each float becomes the sum of those of the multicast memory's members.
extern "C" __global__ void __launch_bounds__(THREADS, 8)
    reduce_multicast(uint4 *to, const uint4 *from, u64 count) {
    copy_tiles<THREADS, Reduce>(to, from, count, threadIdx.x);
}

// Only multimem instructions may use a multicast address, so a bulk copy fetches each tile and the
// threads store it.
extern "C" __global__ void __launch_bounds__(THREADS, 8)
    copy_bulk_multicast(uint4 *to, const uint4 *from, u64 count) {
    constexpr u64 TILE = BULK_BYTES / sizeof(uint4);
    __shared__ __align__(128) uint4 stage[TILE];
    __shared__ u64 barrier;
    if (threadIdx.x == 0) {
        barrier_init(&barrier);
    }
    u32 parity = 0;
    for (u64 first = blockIdx.x * TILE; first < count; first += gridDim.x * TILE) {
        if (threadIdx.x == 0) {
            bulk_load(stage, from + first, BULK_BYTES, &barrier);
        }
        __syncthreads();
        while (!barrier_has_passed(&barrier, parity)) {
        }
        parity ^= 1;
#pragma unroll
        for (u64 i = 0; i < TILE; i += THREADS) {
            multicast_store(to + first + i + threadIdx.x, stage[i + threadIdx.x]);
        }
        __syncthreads();
    }
}

// A block is one thread. A dozen are resident, so some load while others store.
extern "C" __global__ void copy_bulk(uint4 *to, const uint4 *from, u64 count) {
    constexpr u64 TILE = BULK_BYTES / sizeof(uint4);
    __shared__ __align__(128) uint4 stage[TILE];
    __shared__ u64 barrier;
    barrier_init(&barrier);
    u32 parity = 0;
    for (u64 first = blockIdx.x * TILE; first < count; first += gridDim.x * TILE) {
        bulk_load(stage, from + first, BULK_BYTES, &barrier);
        while (!barrier_has_passed(&barrier, parity)) {
        }
        parity ^= 1;
        bulk_store(to + first, stage, BULK_BYTES);
    }
}

// As `chase`, with the smallest bulk copy in place of each load.
extern "C" __global__ void chase_bulk(const u64 *ring, u64 *last, u64 loads, u64 block) {
    if (blockIdx.x != block) {
        return;
    }
    __shared__ uint4 stage;
    __shared__ u64 barrier;
    barrier_init(&barrier);
    u64 address = reinterpret_cast<u64>(ring);
    for (u64 i = 0; i < loads; i++) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        bulk_load(&stage, reinterpret_cast<const uint4 *>(address), sizeof stage, &barrier);
        while (!barrier_has_passed(&barrier, u32(i % 2))) {
        }
        address = u64{stage.y} << 32 | stage.x;
    }
    *last = address;
}
#endif
