// Loads and stores for kernels that follow tables of pointers, which no launcher can check.
#pragma once

#include <cstring>

#include "shim.h"

namespace sim {

// That of the kernel which is running.
inline int running_device = 0;

template <typename Word> Word *checked(Word *pointer) {
    const auto address = reinterpret_cast<CUdeviceptr>(pointer);
    require(address % sizeof(Word) == 0, "words are aligned");
    return reinterpret_cast<Word *>(memory(running_device, address, sizeof(Word)));
}

// A planted fault hits each store to another GPU.
inline bool spoils(const char *name, const void *to) {
    static const std::string planted = text("SIM_FAULT");
    const int gpu = gpu_of(running_device);
    if (planted != name || !fault(name, gpu)) {
        return false;
    }
    const std::string place = place_of(reinterpret_cast<CUdeviceptr>(to));
    return place.starts_with("gpu") && place != "gpu" + std::to_string(gpu);
}

// For a kernel that takes one struct.
template <typename Job, typename Schedule>
Launcher launcher(void (*kernel)(Job), Schedule schedule) {
    return [=](const Launch &launch, void **arguments) {
        const auto job = argument<Job>(arguments, 0);
        enqueue(launch.device, launch.stream, schedule(launch, [=] { kernel(job); }));
    };
}

// The same work, with `running_device` set each time that it is polled.
inline Work on(int device, const Work &work) {
    return [=] {
        running_device = device;
        return !fault("hang", gpu_of(device)) && work();
    };
}

} // namespace sim

template <typename Word> Word load(const Word *from) { return *sim::checked(from); }

template <typename Word> void store(Word *to, std::type_identity_t<Word> value) {
    if (sim::spoils("flip", to)) {
        *reinterpret_cast<char *>(&value) ^= sim::FLIPPED_BIT;
    }
    if (!sim::spoils("drop", to)) {
        *sim::checked(to) = value;
    }
}
