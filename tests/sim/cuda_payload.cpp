// kernels/payload.cu, unchanged, on the CPU.

#include <algorithm>

#include "shim.h"

using sim::argument;

namespace {

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names.
unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t{a} * b) >> 32; }
// NOLINTEND(bugprone-reserved-identifier)

void atomicMin(unsigned long long *least, unsigned long long value) {
    *least = std::min(*least, value);
}

} // namespace

#include "../../kernels/payload.cu" // NOLINT(bugprone-suspicious-include)

namespace {

// Pointers are checked when the kernel runs, so that memory freed in between is noticed.
template <typename Word, typename... Rest>
sim::Launcher launcher(void (*kernel)(Word *, u32, u32, Pattern, Rest *...)) {
    return [=](const sim::Launch &launch, void **arguments) {
        const int device = launch.device;
        const auto data = argument<CUdeviceptr>(arguments, 0);
        const auto first = argument<u32>(arguments, 1);
        const auto count = argument<u32>(arguments, 2);
        const auto pattern = argument<Pattern>(arguments, 3);
        const auto tally = sizeof...(Rest) > 0 ? argument<CUdeviceptr>(arguments, 4) : 0;
        sim::require(launch.threads >= 32, "a block has a warp");
        sim::require(data % sizeof(Word) == 0, "elements are aligned");
        sim::require(pattern.width == sizeof(Word), "the pattern has the kernel's width");
        sim::enqueue(device, launch.stream, [=] {
            auto *words = reinterpret_cast<Word *>(sim::memory(device, data, count * sizeof(Word)));
            const auto run = [&](Rest *...rest) {
                sim::each_thread(launch, [&] { kernel(words, first, count, pattern, rest...); });
            };
            run(reinterpret_cast<Rest *>(sim::memory(device, tally, sizeof(Rest)))...);
            return true;
        });
    };
}

const sim::Kernels registered = {
    {"fill_8", launcher(fill_8)},   {"verify_8", launcher(verify_8)},
    {"fill_16", launcher(fill_16)}, {"verify_16", launcher(verify_16)},
    {"fill_32", launcher(fill_32)}, {"verify_32", launcher(verify_32)},
    {"fill_64", launcher(fill_64)}, {"verify_64", launcher(verify_64)},
};

} // namespace
