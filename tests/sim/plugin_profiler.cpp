// A site's own profiler, in version 4 of the interface. For each collective it logs a line in each
// of two subsystems, which shows whether it ran and what NCCL was logging at the time.

#include <cstdint>

#include "plugin.h"

using sim::Logger;
using sim::nothing;
using sim::OK;

namespace {

constexpr int INFO = 3;
constexpr unsigned long INIT = 1, TUNING = 64;
constexpr int COLLECTIVE = 2;

int init(void **context, int *mask, const char * /*name*/, uint64_t /*id*/, int /*nodes*/,
         int /*ranks*/, int rank, Logger logger) {
    *context = rank == 0 ? reinterpret_cast<void *>(logger) : nullptr;
    *mask = COLLECTIVE;
    return OK;
}

int start_event(Logger log, void **handle, const uint8_t *kind) {
    // Before 2.28, NCCL reports a collective only if its group has a handle.
    *handle = handle;
    if (log != nullptr && *kind == COLLECTIVE) {
        log(INFO, INIT, "", 0, "the site's profiler saw a collective");
        log(INFO, TUNING, "", 0, "TUNING was on");
    }
    return OK;
}

} // namespace

extern "C" {
sim::Entry ncclProfiler_v4[] = {"Site",
                                init,
                                start_event,
                                /*stopEvent*/ nothing,
                                /*recordEventState*/ nothing,
                                /*finalize*/ nothing};
}
