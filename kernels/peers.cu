// Kernels over the windows of GPUs that reach each other by load and store: a barrier, and -D 1
// to 4. The host fetches the peers' pointers, so no header of NCCL's is needed.
//
// The sm_90 build has only the kernel that needs it.

#include "wait.cuh"

constexpr u32 THREADS = 512;
constexpr u32 IN_FLIGHT = 4;

struct Flag {
    // The peer writes `arrived`, and the flag's owner writes `round`.
    u32 arrived, round;
};

struct Team {
    // Each member's flags: one for every block and member.
    Flag *const *flags;
    Patience patience;
    u32 size, me;
};

enum class Element : u32 { Int8, Int32, Int64, Half, Float, Double };

struct Operands {
    Team team;
    // Each member's buffer. For a multicast, the one address that stands for all.
    char *const *from;
    char *const *to;
    u64 from_offset, to_offset, bytes;
    // For an all-to-all, this is the team's first rank in the communicator.
    u32 first_rank;
    Element element;
    u32 width, is_vectorised;
};

// Instructions that CUDA C has no intrinsic for. The CPU simulation defines its own versions.
#ifdef __CUDA_ARCH__
__device__ __forceinline__ void store_release(u32 *to, u32 value) {
    asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

__device__ __forceinline__ u32 load_acquire(u32 *from) {
    u32 value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

template <typename Word> __device__ __forceinline__ Word load(const Word *from) {
    return __ldcg(from);
}

template <typename Word> __device__ __forceinline__ void store(Word *to, Word value) {
    __stcg(to, value);
}

__device__ __forceinline__ u32 add_halves(u32 a, u32 b) {
    asm("add.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

#if __CUDA_ARCH__ >= 900
__device__ __forceinline__ float multicast_load(const float *from) {
    float sum;
    asm volatile("multimem.ld_reduce.global.add.f32 %0, [%1];" : "=f"(sum) : "l"(from) : "memory");
    return sum;
}

__device__ __forceinline__ void multicast_store(float *to, float value) {
    asm volatile("multimem.st.global.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}

__device__ __forceinline__ double multicast_load(const double *from) {
    double sum;
    asm volatile("multimem.ld_reduce.global.add.f64 %0, [%1];" : "=d"(sum) : "l"(from) : "memory");
    return sum;
}

__device__ __forceinline__ void multicast_store(double *to, double value) {
    asm volatile("multimem.st.global.f64 [%0], %1;" ::"l"(to), "d"(value) : "memory");
}

__device__ __forceinline__ uint4 multicast_load(const uint4 *from) {
    uint4 sum;
    asm volatile("multimem.ld_reduce.global.add.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(sum.x), "=r"(sum.y), "=r"(sum.z), "=r"(sum.w)
                 : "l"(from)
                 : "memory");
    return sum;
}

__device__ __forceinline__ void multicast_store(uint4 *to, uint4 value) {
    asm volatile("multimem.st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.x),
                 "r"(value.y), "r"(value.z), "r"(value.w)
                 : "memory");
}
#endif
#endif

// A barrier between the blocks with this index on all members. The round is counted in GPU memory,
// so that a graph can replay the kernel.
__device__ __forceinline__ void meet(const Team &team) {
    __syncthreads();
    for (u32 peer = threadIdx.x; peer < team.size; peer += blockDim.x) {
        const u32 row = blockIdx.x * team.size;
        Flag *own = team.flags[team.me] + row + peer;
        const u32 round = ++own->round;
        store_release(&team.flags[peer][row + team.me].arrived, round);
        await(team.patience, STALLED_AT_BARRIER, peer, round,
              [&] { return load_acquire(&own->arrived); });
    }
    __syncthreads();
}

// Divide a range of bytes among `threads`, `DEPTH` words at a time. `work` gets the first word's
// offset, the distance between the words, and where they end.
template <typename Word, u32 DEPTH, typename Work>
__device__ __forceinline__ void share(u64 start, u64 end, u64 thread, u64 threads, Work work) {
    const u64 stride = threads * sizeof(Word);
    for (u64 at = start + thread * sizeof(Word); at < end; at += DEPTH * stride) {
        work(at, stride, end);
    }
}

// The part of an operation that both buffers have aligned for vectors.
struct Body {
    u64 start, end;

    __device__ __forceinline__ Body(const Operands &job, u64 from, u64 to) {
        const u64 head = (16 - from % 16) % 16;
        const bool has_one = job.is_vectorised != 0 && from % 16 == to % 16 && head < job.bytes;
        start = has_one ? head : 0;
        end = has_one ? head + (job.bytes - head) / 16 * 16 : 0;
    }
};

// Every thread of the team takes different elements, so a sum may be made in place.
template <typename Scalar, typename Words>
__device__ __forceinline__ void reduce(const Operands &job, Words words) {
    const u64 thread = (u64(blockIdx.x) * job.team.size + job.team.me) * blockDim.x + threadIdx.x;
    const u64 threads = u64(gridDim.x) * job.team.size * blockDim.x;
    const Body body(job, job.from_offset, job.to_offset);
    const auto scalars = [&](u64 at, u64 /*stride*/, u64 /*end*/) { words.scalar(job, at); };
    share<Scalar, 1>(0, body.start, thread, threads, scalars);
    share<uint4, IN_FLIGHT>(
        body.start, body.end, thread, threads,
        [&](u64 at, u64 stride, u64 end) { words.vectors(job, at, stride, end); });
    share<Scalar, 1>(body.end, job.bytes, thread, threads, scalars);
}

template <typename Word>
__device__ __forceinline__ Word *input(const Operands &job, u32 peer, u64 at) {
    return reinterpret_cast<Word *>(job.from[peer] + job.from_offset + at);
}

template <typename Word>
__device__ __forceinline__ Word *output(const Operands &job, u32 peer, u64 at) {
    return reinterpret_cast<Word *>(job.to[peer] + job.to_offset + at);
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ < 900
extern "C" __global__ void __launch_bounds__(THREADS) barrier(Team team) { meet(team); }

// Eight bytes of elements, side by side.
template <Element ELEMENT> __device__ __forceinline__ u64 add(u64 a, u64 b) {
    if constexpr (ELEMENT == Element::Int64) {
        return a + b;
    } else if constexpr (ELEMENT == Element::Double) {
        return __double_as_longlong(__longlong_as_double(static_cast<long long>(a)) +
                                    __longlong_as_double(static_cast<long long>(b)));
    } else {
        const auto half = [](u32 x, u32 y) -> u64 {
            constexpr u32 TOPS = 0x80808080U;
            return ELEMENT == Element::Int8    ? ((x & ~TOPS) + (y & ~TOPS)) ^ ((x ^ y) & TOPS)
                   : ELEMENT == Element::Int32 ? x + y
                   : ELEMENT == Element::Half
                       ? add_halves(x, y)
                       : __float_as_uint(__uint_as_float(x) + __uint_as_float(y));
        };
        return half(a, b) | half(a >> 32, b >> 32) << 32;
    }
}

template <Element ELEMENT, typename Scalar> struct PeerWords {
    __device__ __forceinline__ void scalar(const Operands &job, u64 at) const {
        u64 sum = load(input<Scalar>(job, 0, at));
        for (u32 peer = 1; peer < job.team.size; peer++) {
            sum = add<ELEMENT>(sum, load(input<Scalar>(job, peer, at)));
        }
        for (u32 peer = 0; peer < job.team.size; peer++) {
            store(output<Scalar>(job, peer, at), Scalar(sum));
        }
    }

    __device__ __forceinline__ void vectors(const Operands &job, u64 at, u64 stride,
                                            u64 end) const {
        ulonglong2 sums[IN_FLIGHT] = {};
#pragma unroll 1
        for (u32 peer = 0; peer < job.team.size; peer++) {
            ulonglong2 held[IN_FLIGHT] = {};
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; i++) {
                if (at + i * stride < end) {
                    held[i] = load(input<ulonglong2>(job, peer, at + i * stride));
                }
            }
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; i++) {
                sums[i] = peer == 0 ? held[i]
                                    : ulonglong2{add<ELEMENT>(sums[i].x, held[i].x),
                                                 add<ELEMENT>(sums[i].y, held[i].y)};
            }
        }
#pragma unroll 1
        for (u32 peer = 0; peer < job.team.size; peer++) {
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; i++) {
                if (at + i * stride < end) {
                    store(output<ulonglong2>(job, peer, at + i * stride), sums[i]);
                }
            }
        }
    }
};

template <Element ELEMENT, typename Scalar>
__device__ __forceinline__ void reduce_if(const Operands &job) {
    if (job.element == ELEMENT) {
        reduce<Scalar>(job, PeerWords<ELEMENT, Scalar>{});
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) all_reduce(Operands job) {
    meet(job.team);
    reduce_if<Element::Int8, unsigned char>(job);
    reduce_if<Element::Int32, u32>(job);
    reduce_if<Element::Int64, u64>(job);
    reduce_if<Element::Half, unsigned short>(job);
    reduce_if<Element::Float, u32>(job);
    reduce_if<Element::Double, u64>(job);
    meet(job.team);
}

template <typename Word, u32 DEPTH>
__device__ __forceinline__ void copy(const char *from, char *to, u64 start, u64 stop) {
    const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    share<Word, DEPTH>(
        start, stop, thread, u64(gridDim.x) * blockDim.x, [&](u64 at, u64 stride, u64 end) {
            Word held[DEPTH] = {};
#pragma unroll
            for (u32 i = 0; i < DEPTH; i++) {
                if (at + i * stride < end) {
                    held[i] = load(reinterpret_cast<const Word *>(from + at + i * stride));
                }
            }
#pragma unroll
            for (u32 i = 0; i < DEPTH; i++) {
                if (at + i * stride < end) {
                    store(reinterpret_cast<Word *>(to + at + i * stride), held[i]);
                }
            }
        });
}

// Each member gets `bytes`. Senders start with their next member, to avoid an incast.
template <typename Scalar> __device__ __forceinline__ void exchange_if(const Operands &job) {
    for (u32 turn = 1; turn <= job.team.size && job.width == sizeof(Scalar); turn++) {
        const u32 peer = (job.team.me + turn) % job.team.size;
        const u64 from_at = (job.first_rank + peer) * job.bytes;
        const u64 to_at = (job.first_rank + job.team.me) * job.bytes;
        const Body body(job, job.from_offset + from_at, job.to_offset + to_at);
        const char *from = input<char>(job, job.team.me, from_at);
        char *to = output<char>(job, peer, to_at);
        copy<Scalar, 1>(from, to, 0, body.start);
        copy<uint4, 2 * IN_FLIGHT>(from, to, body.start, body.end);
        copy<Scalar, 1>(from, to, body.end, job.bytes);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) all_to_all(Operands job) {
    meet(job.team);
    exchange_if<unsigned char>(job);
    exchange_if<unsigned short>(job);
    exchange_if<u32>(job);
    exchange_if<u64>(job);
    meet(job.team);
}
#endif

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
// The NVSwitch adds floats as vectors, but doubles one at a time.
template <typename Scalar, typename Word> struct MulticastWords {
    __device__ __forceinline__ void scalar(const Operands &job, u64 at) const {
        multicast_store(output<Scalar>(job, 0, at), multicast_load(input<Scalar>(job, 0, at)));
    }

    __device__ __forceinline__ void vectors(const Operands &job, u64 at, u64 stride,
                                            u64 end) const {
        constexpr u32 PARTS = 16 / sizeof(Word);
        Word held[IN_FLIGHT * PARTS] = {};
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT * PARTS; i++) {
            if (at + i / PARTS * stride < end) {
                held[i] = multicast_load(input<Word>(job, 0, at + i / PARTS * stride) + i % PARTS);
            }
        }
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT * PARTS; i++) {
            if (at + i / PARTS * stride < end) {
                multicast_store(output<Word>(job, 0, at + i / PARTS * stride) + i % PARTS, held[i]);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) all_reduce_multicast(Operands job) {
    meet(job.team);
    if (job.element == Element::Float) {
        reduce<float>(job, MulticastWords<float, uint4>{});
    } else {
        reduce<double>(job, MulticastWords<double, double>{});
    }
    meet(job.team);
}
#endif
