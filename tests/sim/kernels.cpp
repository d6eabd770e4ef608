// kernels/payload.cu, unchanged, on the CPU. Its threads never wait for each other, so they can
// run one after another.

#include <algorithm>
#include <bit>
#include <map>

#include "driver.h"

namespace {

struct Index {
    unsigned x;
};
Index threadIdx, blockIdx, blockDim, gridDim;

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names.
#define __global__
#define __device__
#define __forceinline__ inline

unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t{a} * b) >> 32; }
unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
long long __double_as_longlong(double value) { return std::bit_cast<long long>(value); }
// NOLINTEND(bugprone-reserved-identifier)

void atomicAdd(unsigned long long *total, unsigned long long value) { *total += value; }
void atomicMin(unsigned long long *least, unsigned long long value) {
    *least = std::min(*least, value);
}

} // namespace

#include "../../kernels/payload.cu" // NOLINT(bugprone-suspicious-include)

namespace {

template <typename T> T argument(void **arguments, int index) {
    return *static_cast<T *>(arguments[index]);
}

// Pointers are checked when the kernel runs, so that memory freed in between is noticed.
template <typename Word, typename... Rest>
sim::Launcher launcher(void (*kernel)(Word *, u32, Pattern, Rest *...)) {
    return [=](unsigned blocks, unsigned threads, void **arguments) -> sim::Work {
        const int device = sim::current_device();
        const auto data = argument<CUdeviceptr>(arguments, 0);
        const auto count = argument<u32>(arguments, 1);
        const auto pattern = argument<Pattern>(arguments, 2);
        const auto tally = sizeof...(Rest) > 0 ? argument<CUdeviceptr>(arguments, 3) : 0;
        sim::require(data % sizeof(Word) == 0, "elements are aligned");
        sim::require(pattern.width == sizeof(Word), "the pattern has the kernel's width");
        return [=] {
            auto *words = reinterpret_cast<Word *>(sim::memory(device, data, count * sizeof(Word)));
            gridDim.x = blocks;
            blockDim.x = threads;
            // Backwards, so that the first wrong element is not simply the first one met.
            for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
                for (threadIdx.x = threads; threadIdx.x-- > 0;) {
                    kernel(words, count, pattern,
                           reinterpret_cast<Rest *>(sim::memory(device, tally, sizeof(Rest)))...);
                }
            }
            return true;
        };
    };
}

} // namespace

sim::Launcher sim::find_kernel(const std::string &name) {
    std::map<std::string, Launcher> kernels = {
        {"fill_8", launcher(fill_8)},   {"verify_8", launcher(verify_8)},
        {"fill_16", launcher(fill_16)}, {"verify_16", launcher(verify_16)},
        {"fill_32", launcher(fill_32)}, {"verify_32", launcher(verify_32)},
        {"fill_64", launcher(fill_64)}, {"verify_64", launcher(verify_64)},
    };
    return kernels[name];
}
