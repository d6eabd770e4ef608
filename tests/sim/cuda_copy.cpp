// kernels/copy.cu, unchanged, on the CPU.

#include <array>
#include <cstring>
#include <span>

#include "fibers.h"

// Blocks run in turn, so a static variable is shared by the threads of one.
#undef __shared__
#undef __align__
// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names.
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
// NOLINTEND(bugprone-reserved-identifier)

using sim::argument;
using sim::require;

namespace {

// While a multicast kernel runs: its multicast address, and where that is in each member's memory.
const uint4 *multicast_start = nullptr;
std::vector<char *> replicas;

// Each look at the clock takes a second.
unsigned long long global_timer() {
    static unsigned long long now = 0;
    return now += 1'000'000'000;
}

void multicast_store(const uint4 *to, uint4 value) {
    for (char *replica : replicas) {
        reinterpret_cast<uint4 *>(replica)[to - multicast_start] = value;
    }
}

uint4 multicast_sum(const uint4 *from) {
    std::array<float, 4> sums{};
    for (const char *replica : replicas) {
        const auto *terms = reinterpret_cast<const float *>(replica) + 4 * (from - multicast_start);
        std::ranges::transform(sums, std::span(terms, 4), sums.begin(), std::plus{});
    }
    return std::bit_cast<uint4>(sums);
}

// A barrier here counts its phases. A load arrives only once it has been waited for.
std::function<void()> arrive;

void barrier_init(unsigned long long *barrier) { *barrier = 0; }

void bulk_load(uint4 *stage, const uint4 *from, unsigned bytes, unsigned long long *barrier) {
    require(!arrive, "a phase ends before the next begins");
    require((reinterpret_cast<uintptr_t>(from) | bytes) % 16 == 0, "a bulk copy is aligned");
    arrive = [=] {
        std::memcpy(stage, from, bytes);
        ++*barrier;
    };
}

bool barrier_has_passed(const unsigned long long *barrier, unsigned parity) {
    const bool passed = *barrier % 2 != parity;
    require(passed || arrive, "a load is on its way");
    if (!passed) {
        std::exchange(arrive, nullptr)();
    }
    return passed;
}

void bulk_store(uint4 *to, const uint4 *stage, unsigned bytes) { std::memcpy(to, stage, bytes); }

} // namespace

#include "../../kernels/copy.cu" // NOLINT(bugprone-suspicious-include)

namespace {

// The range must be the device's to use, and multicast memory if and only if that is said.
uint4 *vectors(int device, CUdeviceptr address, size_t bytes, bool is_multicast) {
    require(address % sizeof(uint4) == 0 && bytes % BULK_BYTES == 0, "tiles are whole");
    auto *start = reinterpret_cast<uint4 *>(address); // NOLINT(performance-no-int-to-ptr)
    if (is_multicast) {
        multicast_start = start;
        replicas = sim::replicas(device, address, bytes);
    } else {
        sim::memory(device, address, bytes);
    }
    return start;
}

template <typename Source>
sim::Launcher copier(void (*kernel)(uint4 *, Source *, u64), const std::string &engine,
                     bool has_barriers = false) {
    return [=](const sim::Launch &launch, void **arguments) {
        const auto to = argument<CUdeviceptr>(arguments, 0);
        const auto from = argument<CUdeviceptr>(arguments, 1);
        const auto count = argument<u64>(arguments, 2);
        const size_t bytes = count * sizeof(uint4);
        require(launch.threads == (engine == "tma" ? 1 : THREADS), "the block has its size");
        if (has_barriers) {
            sim::trace("launch with bulk loads");
        }
        sim::copy(launch.device, launch.stream, {engine, from, to, bytes}, [=] {
            uint4 *source = vectors(launch.device, from, bytes, engine == "reduce");
            uint4 *destination = vectors(launch.device, to, bytes, engine == "multicast");
            const auto thread = [&] { kernel(destination, source, count); };
            if (has_barriers) {
                require(sim::Fibers(launch, thread)(), "the kernel waits for no other");
            } else {
                sim::each_thread(launch, thread);
            }
        });
    };
}

void launch_write(const sim::Launch &launch, void **arguments) {
    const auto to = argument<CUdeviceptr>(arguments, 0);
    const auto step = argument<u64>(arguments, 1);
    const auto count = argument<u64>(arguments, 2);
    const size_t bytes = count * sizeof(uint4);
    require(launch.threads == THREADS, "the block has its size");
    sim::copy(launch.device, launch.stream, {"write", to, to, bytes}, [=] {
        auto *words = reinterpret_cast<ulonglong2 *>(vectors(launch.device, to, bytes, false));
        sim::each_thread(launch, [&] { write_sequence(words, step, count); });
    });
}

void launch_sum(const sim::Launch &launch, void **arguments) {
    const auto to = argument<CUdeviceptr>(arguments, 0);
    const auto from = argument<CUdeviceptr>(arguments, 1);
    const auto count = argument<u64>(arguments, 2);
    const size_t bytes = count * sizeof(uint4);
    require(launch.threads == THREADS, "the block has its size");
    sim::copy(launch.device, launch.stream, {"read", from, to, bytes}, [=] {
        auto *words = reinterpret_cast<ulonglong2 *>(vectors(launch.device, from, bytes, false));
        char *sums = sim::memory(launch.device, to, sizeof(u64) * launch.blocks * launch.threads);
        sim::each_thread(launch, [&] { sum_words(reinterpret_cast<u64 *>(sums), words, count); });
    });
}

void launch_hold(const sim::Launch &launch, void **arguments) {
    auto *gate = reinterpret_cast<Gate *>(
        sim::memory(launch.device, argument<CUdeviceptr>(arguments, 0), sizeof(Gate)));
    const auto patience = argument<u64>(arguments, 1);
    require(gate->open == 0, "the gate is shut");
    if (sim::fault("blocking-launch", sim::gpu_of(launch.device))) {
        hold(gate, patience);
    }
    sim::hold(launch.device, launch.stream, &gate->open);
}

sim::Launcher chaser(void (*kernel)(const u64 *, u64 *, u64, u64)) {
    return [=](const sim::Launch &launch, void **arguments) {
        const auto ring = argument<CUdeviceptr>(arguments, 0);
        const auto last = argument<CUdeviceptr>(arguments, 1);
        const auto loads = argument<u64>(arguments, 2);
        const auto block = argument<u64>(arguments, 3);
        if (kernel == chase_bulk) {
            sim::trace("launch with bulk loads");
        }
        sim::copy(launch.device, launch.stream, {"chase", ring, last, loads}, [=] {
            const auto word = [&](CUdeviceptr address) {
                return reinterpret_cast<u64 *>(sim::memory(launch.device, address, sizeof(u64)));
            };
            sim::each_thread(launch, [&] { kernel(word(ring), word(last), loads, block); });
        });
    };
}

const sim::Kernels registered = {
    {"copy", copier(copy, "sm")},
    {"copy_both_ways", copier(copy_both_ways, "both-ways")},
    {"copy_bulk", copier(copy_bulk, "tma")},
    {"copy_multicast", copier(copy_multicast, "multicast")},
    {"copy_bulk_multicast", copier(copy_bulk_multicast, "multicast", true)},
    {"reduce_multicast", copier(reduce_multicast, "reduce")},
    {"write_sequence", launch_write},
    {"sum_words", launch_sum},
    {"hold", launch_hold},
    {"chase", chaser(chase)},
    {"chase_bulk", chaser(chase_bulk)},
};

} // namespace
