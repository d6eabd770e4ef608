// Waiting for another GPU, never for ever.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;

// What a kernel gave up on. It is in host memory, and all zero until then.
struct alignas(16) Stall {
    u32 kind, who, seen, wanted;
};
constexpr u32 STALLED_AT_BARRIER = 1;
constexpr u32 STALLED_AT_SIGNAL = 2;
constexpr u32 STALLED_AT_FLUSH = 3;

struct Patience {
    Stall *stall;
    u64 nanoseconds;
};

// EFA's counters have no more.
constexpr int COUNTER_BITS = 31;

// A build for the CPU brings its own.
#ifdef __CUDACC__
__device__ __forceinline__ u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__device__ __forceinline__ void relax() {}
#endif

__device__ __forceinline__ bool has_stalled(Patience patience) {
    return *static_cast<volatile u32 *>(&patience.stall->kind) != 0;
}

// Until a counter, which may wrap round, has reached `wanted`.
template <typename Read>
__device__ __forceinline__ void await(Patience patience, u32 kind, u32 who, u32 wanted, Read read) {
    // Reading host memory is slow, so only a long wait asks whether an earlier one gave up.
    constexpr u64 LONG = 10'000'000;
    const u64 start = nanoseconds();
    for (u32 seen = read(); (seen - wanted) >> (COUNTER_BITS - 1) & 1; seen = read()) {
        const u64 waited = nanoseconds() - start;
        if (waited > LONG && has_stalled(patience)) {
            return;
        }
        if (waited > patience.nanoseconds) {
            *patience.stall = {kind, who, seen, wanted};
            return;
        }
        relax();
    }
}
