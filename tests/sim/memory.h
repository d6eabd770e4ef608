// The simulated driver's table of memory. Whoever reads or changes it holds `mutex`.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "driver.h"

namespace sim {

// In place of a device, for host memory.
constexpr int PINNED = -1;

// What cuMemCreate and cuMulticastCreate make.
struct Physical;

struct Allocation {
    int device;
    size_t bytes;
    std::string place;
    // Of a mapping: what it shows, from where, and to which devices.
    std::shared_ptr<Physical> physical{};
    size_t offset = 0;
    std::set<int> users{};
};

extern std::map<CUdeviceptr, Allocation> &allocations;

// The allocation that holds the address, and its start; or null.
std::pair<CUdeviceptr, Allocation *> find(CUdeviceptr address);
size_t usable_bytes(const Allocation &allocation);

CUresult allocate(CUdeviceptr *address, int device, size_t bytes);
void release(CUdeviceptr address);

// Of the device's free memory, if it has so much.
bool take(int device, size_t bytes);
void give_back(int device, size_t bytes);

inline std::string gpu_name(int gpu) { return "gpu" + std::to_string(gpu); }

inline char *pointer(CUdeviceptr address) {
    return reinterpret_cast<char *>(address); // NOLINT(performance-no-int-to-ptr)
}

// Most results of a CUDA call are optional.
template <typename Place, typename Value> CUresult give(Place *place, Value value) {
    if (place != nullptr) {
        *place = Place(value);
    }
    return CUDA_SUCCESS;
}

} // namespace sim
