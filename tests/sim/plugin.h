// NCCL's plugin interfaces, which its packages have no headers for. Only the layouts matter.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sim {

constexpr int OK = 0;
constexpr int SYSTEM_ERROR = 2;
constexpr int HOST_AND_GPU_POINTERS = 3;

using Logger = void (*)(int level, unsigned long subsystems, const char *file, int line,
                        const char *format, ...);

// For a function that has nothing to do or to give. Its arguments are left out.
inline int nothing() { return OK; }

// A plugin is its name and a row of functions.
struct Entry {
    template <typename Function>
    Entry(Function *function) : address(reinterpret_cast<const void *>(function)) {}
    Entry(std::nullptr_t) : address(nullptr) {}

    const void *address;
};

} // namespace sim
