// What the parts of the simulated driver offer to each other, and to the other stand-ins.
#pragma once

#include <cuda.h>

#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "settings.h"

namespace sim {

extern std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

// The device of this thread's context. It is a fault to have none.
int current_device();
// The CUDA runtime starts a thread on device 0.
int current_device_or_first();
int device_of(CUcontext context);
// The machine's number for a device, whatever this process is allowed to see.
int gpu_of(int device);
std::string uuid_of(int device);
bool is_capturing();
// The number that are live is traced at exit.
void count_objects(long change);

// Polled until it returns true. A graph runs a fresh copy at each launch.
using Work = std::function<bool()>;

void enqueue(int device, CUstream stream, Work work);

// The stream waits until the word is set. From then on its events read a modelled clock, and its
// copies are traced and take planted faults.
void hold(int device, CUstream stream, const volatile unsigned *open);

struct Copy {
    std::string engine;
    CUdeviceptr from, to;
    size_t size; // Bytes, or for a chase, loads.
};
void copy(int device, CUstream stream, const Copy &what, std::function<void()> move);

// The range must lie in one allocation that the device can use.
char *memory(int device, CUdeviceptr address, size_t bytes);
// The same for multicast memory: where the range is in each member.
std::vector<char *> replicas(int device, CUdeviceptr address, size_t bytes);
// NCCL rounds an allocation up, but only so much of it may be used.
void limit(CUdeviceptr address, size_t bytes);
// Like `gpu2`, `host`, `peer`, `multicast` or `pageable`.
std::string place_of(CUdeviceptr address);

struct Launch {
    int device;
    CUstream stream;
    unsigned blocks, threads;
};
using Launcher = std::function<void(const Launch &launch, void **arguments)>;

// Making one of these registers its kernels.
struct Kernels {
    Kernels(std::initializer_list<std::pair<const std::string, Launcher>> launchers);
};

} // namespace sim
