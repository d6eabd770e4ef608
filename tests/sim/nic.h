// What the network plugin puts in a device communicator, for the simulated kernels to call.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sim {

struct Nic {
    struct Put {
        int context, peer;
        // The plugin's handles of registered memory. Without them, it is only a signal.
        void *to, *from;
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
