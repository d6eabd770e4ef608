// What a kernel's source needs to compile for the CPU.
#pragma once

#include <bit>

#include "driver.h"

struct Index {
    unsigned x;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct alignas(16) ulonglong2 {
    unsigned long long x, y;
};

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names.
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__
#define __align__(bytes) alignas(bytes)

template <typename T> T __ldcg(const T *from) { return *from; }
template <typename T> void __stcg(T *to, T value) { *to = value; }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline long long __double_as_longlong(double value) { return std::bit_cast<long long>(value); }
inline double __longlong_as_double(long long bits) { return std::bit_cast<double>(bits); }
// NOLINTEND(bugprone-reserved-identifier)

template <typename T> T atomicAdd(T *total, std::type_identity_t<T> value) {
    return std::exchange(*total, *total + value);
}

namespace sim {

template <typename T> T argument(void **arguments, int index) {
    return *static_cast<T *>(arguments[index]);
}

// For threads that never wait for each other. Backwards, so that nothing can lean on their order.
template <typename Thread> void each_thread(const Launch &launch, Thread thread) {
    gridDim.x = launch.blocks;
    blockDim.x = launch.threads;
    for (blockIdx.x = launch.blocks; blockIdx.x-- > 0;) {
        for (threadIdx.x = launch.threads; threadIdx.x-- > 0;) {
            thread();
        }
    }
}

} // namespace sim
