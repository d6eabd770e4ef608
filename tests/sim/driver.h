// What the simulated driver offers to the other stand-ins.
#pragma once

#include <cuda.h>

#include <functional>

#include "settings.h"

namespace sim {

// Polled until it returns true. A graph runs a fresh copy at each launch.
using Work = std::function<bool()>;

// The device of this thread's context. It is a fault to have none.
int current_device();
std::string uuid_of(int device);

void enqueue(int device, CUstream stream, Work work);

// The range must lie in one allocation of the device.
char *memory(int device, CUdeviceptr address, size_t bytes);

// Empty if kernels/payload.cu has no such kernel.
using Launcher = std::function<Work(unsigned blocks, unsigned threads, void **arguments)>;
Launcher find_kernel(const std::string &name);

} // namespace sim
