// What the simulated NCCL puts in a device communicator, for the simulated kernels to call.
#pragma once

#include <nccl_device/host.h>

namespace sim {

struct Nic {
    struct Put {
        int context, peer;
        // Without a window, it is only a signal.
        ncclWindow_t to, from;
        size_t to_offset, from_offset, bytes;
        unsigned signal;
    };

    virtual ~Nic() = default;
    virtual void post(const Put &put) = 0;
    virtual uint64_t signal(int context, unsigned signal) = 0;
    // The sources may be written again. The puts need not have arrived.
    virtual void flush(int context) = 0;
};

} // namespace sim
