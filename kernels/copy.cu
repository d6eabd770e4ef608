// The kernels of memcpy_perf. A count is in 16-byte vectors.
//
// Loads and stores bypass the first-level cache: it is the only one that keeps a peer's memory, and
// a hit there would pass for a transfer.

using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 THREADS = 256;
constexpr u32 WARP = 32;
// With eight blocks resident, a multiprocessor has 128 KiB on its way.
constexpr u32 IN_FLIGHT = 4;

struct Gate {
    u32 open;
    u32 gave_up;
};

// Instructions that CUDA C has no name for. A build for the CPU brings its own.
#ifdef __CUDA_ARCH__
__device__ __forceinline__ u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__device__ __forceinline__ void multicast_store(uint4 *to, uint4 value) {
    asm volatile("multimem.st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.x),
                 "r"(value.y), "r"(value.z), "r"(value.w)
                 : "memory");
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

// It returns once the stage may be written again.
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
template <u32 TEAM, typename Store>
__device__ __forceinline__ void copy_tiles(uint4 *to, const uint4 *from, u64 count, u32 member,
                                           Store store) {
    constexpr u64 TILE = u64{TEAM} * IN_FLIGHT;
    for (u64 first = blockIdx.x * TILE + member; first < count; first += gridDim.x * TILE) {
        uint4 held[IN_FLIGHT];
#pragma unroll
        for (u64 i = 0; i < IN_FLIGHT; i++) {
            held[i] = __ldcg(from + first + i * TEAM);
        }
#pragma unroll
        for (u64 i = 0; i < IN_FLIGHT; i++) {
            store(to + first + i * TEAM, held[i]);
        }
    }
}

struct Plain {
    __device__ __forceinline__ void operator()(uint4 *to, uint4 value) const { __stcg(to, value); }
};

// For all the copies: a block has THREADS threads, and the bytes are a multiple of 16 KiB.
extern "C" __global__ void __launch_bounds__(THREADS, 8)
    copy(uint4 *to, const uint4 *from, u64 count) {
    copy_tiles<THREADS>(to, from, count, threadIdx.x, Plain{});
}

// Even warps copy the first half of `a` to `b`, and odd warps the second half of `b` to `a`.
extern "C" __global__ void __launch_bounds__(THREADS, 8)
    copy_both_ways(uint4 *b, uint4 *a, u64 count) {
    const u32 warp = threadIdx.x / WARP;
    const u32 member = warp / 2 * WARP + threadIdx.x % WARP;
    const u64 half = count / 2;
    const bool back = warp % 2 != 0;
    copy_tiles<THREADS / 2>(back ? a + half : b, back ? b + half : a, half, member, Plain{});
}

// Keeps a stream waiting until the host has queued all the work.
extern "C" __global__ void hold(volatile Gate *gate, u64 patience_ns) {
    const u64 start = nanoseconds();
    while (gate->open == 0) {
        if (nanoseconds() - start > patience_ns) {
            gate->gave_up = 1;
            return;
        }
    }
}

// Follows a ring of addresses, in one block of the grid so that each multiprocessor gets its turn.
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

struct Multicast {
    __device__ __forceinline__ void operator()(uint4 *to, uint4 value) const {
        multicast_store(to, value);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 8)
    copy_multicast(uint4 *to, const uint4 *from, u64 count) {
    copy_tiles<THREADS>(to, from, count, threadIdx.x, Multicast{});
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
#endif
