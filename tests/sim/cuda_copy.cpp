// kernels/copy.cu, unchanged, on the CPU.

#include <cstring>

#include "shim.h"

using sim::argument;
using sim::require;

namespace {

// While a multicast kernel runs: its destination, and where that is in each member's memory.
const uint4 *multicast_start = nullptr;
std::vector<char *> replicas;

// Each look at the clock takes a second.
unsigned long long nanoseconds() {
    static unsigned long long now = 0;
    return now += 1'000'000'000;
}

void multicast_store(const uint4 *to, uint4 value) {
    for (char *replica : replicas) {
        reinterpret_cast<uint4 *>(replica)[to - multicast_start] = value;
    }
}

// A barrier here counts its phases. A load arrives only once it has been waited for.
std::function<void()> arrive;

void barrier_init(unsigned long long *barrier) { *barrier = 0; }

void bulk_load(uint4 *stage, const uint4 *from, unsigned bytes, unsigned long long *barrier) {
    require(!arrive, "a phase ends before the next begins");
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

template <typename Source>
sim::Launcher copier(void (*kernel)(uint4 *, Source *, u64), const std::string &engine) {
    return [=](const sim::Launch &launch, void **arguments) {
        const auto to = argument<CUdeviceptr>(arguments, 0);
        const auto from = argument<CUdeviceptr>(arguments, 1);
        const auto count = argument<u64>(arguments, 2);
        const size_t bytes = count * sizeof(uint4);
        require(launch.threads == (engine == "tma" ? 1 : THREADS), "the block has its size");
        require((to | from) % sizeof(uint4) == 0 && bytes % BULK_BYTES == 0, "tiles are whole");
        sim::copy(launch.device, launch.stream, {engine, from, to, bytes}, [=] {
            auto *source = reinterpret_cast<uint4 *>(sim::memory(launch.device, from, bytes));
            auto *destination = reinterpret_cast<uint4 *>(to); // NOLINT(performance-no-int-to-ptr)
            if (engine == "multicast") {
                multicast_start = destination;
                replicas = sim::replicas(launch.device, to, bytes);
            } else {
                sim::memory(launch.device, to, bytes);
            }
            sim::each_thread(launch, [&] { kernel(destination, source, count); });
        });
    };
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

void launch_chase(const sim::Launch &launch, void **arguments) {
    const auto ring = argument<CUdeviceptr>(arguments, 0);
    const auto last = argument<CUdeviceptr>(arguments, 1);
    const auto loads = argument<u64>(arguments, 2);
    const auto block = argument<u64>(arguments, 3);
    sim::copy(launch.device, launch.stream, {"chase", ring, last, loads}, [=] {
        const auto word = [&](CUdeviceptr address) {
            return reinterpret_cast<u64 *>(sim::memory(launch.device, address, sizeof(u64)));
        };
        sim::each_thread(launch, [&] { chase(word(ring), word(last), loads, block); });
    });
}

const sim::Kernels registered = {
    {"copy", copier(copy, "sm")},
    {"copy_both_ways", copier(copy_both_ways, "both-ways")},
    {"copy_bulk", copier(copy_bulk, "tma")},
    {"copy_multicast", copier(copy_multicast, "multicast")},
    {"hold", launch_hold},
    {"chase", launch_chase},
};

} // namespace
