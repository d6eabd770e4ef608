// Puts that the GPU starts, through NCCL's device API. nvcc compiles this against the headers of
// the NCCL that is loaded, since the API is inline code that changes with each release.
//
// EFA delivers puts in any order, and a signal there vouches only for its own put. So every put
// carries a signal, their number never depends on the data, and the receiver counts them.

#ifdef __CUDACC__
#include <nccl_device.h>
#endif

#include "wait.cuh"

constexpr u32 THREADS = 128;
constexpr u32 COUNT_WORDS = 32;
// A message is shared out among the contexts in multiples of this.
constexpr u64 GRAIN = 4096;

struct Description {
    u32 backend, contexts;
};

// Member m gets the region at `from_offset + m * region_bytes`, in its region number `me`.
struct Puts {
    const ncclDevComm *comm;
    ncclWindow_t from, to;
    u64 from_offset, to_offset, region_bytes, row_bytes;
    // Each member's rows. If null, it gets one.
    const u32 *counts;
    // The offsets of the same counts and of the receiver's, if they are to go too.
    u64 counts_from, counts_to;
    u32 sends_counts;
    // Member m is rank `first_rank + m * rank_stride`. The near ones get no put.
    u32 first_rank, rank_stride, members, me, first_near, near;
    u32 signal, contexts;
};

struct Await {
    const ncclDevComm *comm;
    // For each context, what the signal has to reach. It is in GPU memory, so that a graph can
    // replay the kernel.
    u32 *awaited;
    Patience patience;
    u32 senders, sends_counts, signal, contexts, flushes;
};

extern "C" __global__ void gin_describe(const ncclDevComm *comm, Description *description) {
    *description = {comm->ginNetDeviceTypes[0], comm->ginContextCount};
}

// A block for each context.
extern "C" __global__ void __launch_bounds__(THREADS) gin_put(Puts job) {
    const u32 context = blockIdx.x;
    const ncclGin gin(*job.comm, int(context));
    const ncclTeam world = ncclTeamWorld(*job.comm);
    const ncclGin_WeakSignalInc signal{job.signal};
    // The next member first, so that no member is everybody's target at once.
    for (u32 turn = threadIdx.x; turn < job.members; turn += blockDim.x) {
        const u32 member = (job.me + 1 + turn) % job.members;
        if (member - job.first_near < job.near) {
            continue;
        }
        const int peer = int(job.first_rank + member * job.rank_stride);
        const u64 rows = job.counts != nullptr ? job.counts[u64(member) * COUNT_WORDS] : 1;
        // Only a damaged count is too large.
        const u64 bytes = min(rows * job.row_bytes, job.region_bytes);
        const u64 piece = ((bytes + job.contexts - 1) / job.contexts + GRAIN - 1) / GRAIN * GRAIN;
        const u64 start = context * piece;
        if (start < bytes) {
            gin.put(world, peer, job.to, job.to_offset + job.me * job.region_bytes + start,
                    job.from, job.from_offset + member * job.region_bytes + start,
                    min(piece, bytes - start), signal);
        } else {
            gin.signal(world, peer, signal);
        }
        if (job.sends_counts != 0 && context == 0) {
            constexpr u64 STRIDE = COUNT_WORDS * sizeof(u32);
            gin.put(world, peer, job.to, job.counts_to + job.me * STRIDE, job.from,
                    job.counts_from + member * STRIDE, sizeof(u32), signal);
        }
    }
}

// A block of one thread for each context.
extern "C" __global__ void gin_await(Await job) {
    const u32 context = blockIdx.x;
    const ncclGin gin(*job.comm, int(context));
    const u32 puts_each = job.sends_counts != 0 && context == 0 ? 2 : 1;
    const u32 wanted = job.awaited[context] += puts_each * job.senders;
    await(job.patience, STALLED_AT_SIGNAL, job.signal, wanted,
          [&] { return u32(gin.readSignal(job.signal, COUNTER_BITS)); });
    // It counts clock cycles, of which a nanosecond has at most two.
    const u64 cycles = 2 * job.patience.nanoseconds;
    if (job.flushes != 0 &&
        gin.flush(ncclCoopThread(), cuda::memory_order_acquire, ncclGin_None{}, cycles) !=
            ncclSuccess &&
        !has_stalled(job.patience)) {
        *job.patience.stall = {STALLED_AT_FLUSH, context, 0, 0};
    }
}
