// A network plugin for NCCL, in version 6 of the interface, which every release still takes. It
// plays the vendor in whose folder it is installed. Its connections carry nothing, since the layer
// in front of NCCL moves the bytes.

#include <dlfcn.h>

#include <cstring>

#include "machine.h"
#include "plugin.h"

using sim::nothing;
using sim::OK;

namespace {

struct Properties {
    const char *name, *pci_path;
    uint64_t guid;
    int pointers, mbit_s, port;
    float latency;
    int max_comms, max_receives;
};

const char *vendor() {
    Dl_info self;
    dladdr(reinterpret_cast<void *>(vendor), &self);
    return std::strstr(self.dli_fname, "ofi") != nullptr     ? "Libfabric"
           : std::strstr(self.dli_fname, "/gib/") != nullptr ? "gIB"
                                                             : "FasTrak";
}

bool is(const char *name) { return std::strcmp(vendor(), name) == 0; }

std::vector<std::string> nics;

int init(sim::Logger log) {
    constexpr int INFO = 3;
    constexpr int INIT_AND_NET = 0x11;
    if (nics.empty()) {
        nics = is("FasTrak") ? std::vector<std::string>{"eth1"} : sim::usable_nics(is("Libfabric"));
    }
    // These two are aws-ofi-nccl's lines, as public logs have them.
    if (is("Libfabric") && nics.empty()) {
        log(INFO, INIT_AND_NET, __func__, __LINE__, "NET/OFI aws-ofi-nccl initialization failed");
    } else if (is("Libfabric")) {
        log(INFO, INIT_AND_NET, __func__, __LINE__,
            "NET/OFI Selected provider is %s, fabric is efa (found %zu nics)",
            sim::text("SIM_PROVIDER", "efa").c_str(), nics.size());
    }
    // Google's refuses to start without the variables of its script.
    const bool is_set_up = !is("gIB") || sim::text("NCCL_NET") == "gIB";
    return nics.empty() || !is_set_up ? sim::SYSTEM_ERROR : OK;
}

int count_devices(int *count) {
    *count = int(nics.size());
    return OK;
}

int describe(int device, Properties *properties) {
    *properties = {nics.at(device).c_str(),
                   nullptr,
                   uint64_t(device),
                   sim::HOST_AND_GPU_POINTERS,
                   400000,
                   1,
                   0,
                   65536,
                   1};
    return OK;
}

// NCCL only checks that a handle is not null.
int give(void **handle) {
    *handle = &nics;
    return OK;
}

int listen_or_connect(int /*device*/, void * /*address*/, void **comm) { return give(comm); }
int accept(void * /*listener*/, void **comm) { return give(comm); }
int register_memory(void * /*comm*/, void * /*data*/, int /*bytes*/, int /*type*/, void **region) {
    return give(region);
}
int carry() { return sim::SYSTEM_ERROR; }

} // namespace

extern "C" {
sim::Entry ncclNetPlugin_v6[] = {vendor(),
                                 init,
                                 count_devices,
                                 describe,
                                 listen_or_connect,
                                 listen_or_connect,
                                 accept,
                                 register_memory,
                                 /*regMrDmaBuf*/ nullptr,
                                 /*deregMr*/ nothing,
                                 /*isend*/ carry,
                                 /*irecv*/ carry,
                                 /*iflush*/ carry,
                                 /*test*/ carry,
                                 /*closeSend*/ nothing,
                                 /*closeRecv*/ nothing,
                                 /*closeListen*/ nothing};
}
