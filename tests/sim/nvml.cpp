// A stand-in for libnvidia-ml.so.1. It has the driver's GPUs.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

#include "settings.h"

namespace {
int started = 0;
std::array<int, 10> gpus = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
constexpr int NOT_SUPPORTED = 3;

bool is_slow(const int *device) {
    sim::require(started > 0, "NVML has been started");
    return *device == sim::number("SIM_SLOW_GPU", -1);
}

// With SIM_CLIQUES, the job's processes are shared out among so many NVLink domains.
unsigned clique_of(const int *device) {
    const long part = sim::process_rank() * sim::number("SIM_CLIQUES", 0) /
                      sim::number("OMPI_COMM_WORLD_SIZE", 1);
    return 7 + *device / sim::number("SIM_CLIQUE_SIZE", 8) + 8 * part;
}
} // namespace

// As nvml.h lays them out.
struct PciInfo {
    std::array<char, 16> legacy_bus_id;
    unsigned domain, bus, device, device_id, subsystem_id;
    std::array<char, 32> bus_id;
};
struct FabricInfo {
    std::array<unsigned char, 16> cluster;
    int status;
    unsigned clique;
    unsigned char state;
};
struct VersionedFabricInfo {
    unsigned version;
    FabricInfo info;
    unsigned health;
};

extern "C" {

int nvmlInit_v2() {
    while (sim::fault("hang-nvml", 0)) {
        pause();
    }
    started++;
    return 0;
}

int nvmlShutdown() {
    started--;
    return 0;
}

int nvmlSystemGetDriverVersion(char *version, unsigned int length) {
    sim::require(started > 0, "NVML has been started");
    std::snprintf(version, length, "0.0-simulated");
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = std::max(1L, sim::number("SIM_GPUS", 8));
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **device) {
    sim::require(started > 0 && index < gpus.size(), "the GPU is there");
    *device = &gpus.at(index);
    return 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, int **device) {
    *device = &gpus.at(std::string(uuid).back() - '0');
    return 0;
}

int nvmlDeviceGetMaxPcieLinkGeneration(const int * /*device*/, unsigned *generation) {
    *generation = sim::number("SIM_PCIE_GENERATION", 5);
    return 0;
}

int nvmlDeviceGetCurrPcieLinkGeneration(const int *device, unsigned *generation) {
    return nvmlDeviceGetMaxPcieLinkGeneration(device, generation);
}

int nvmlDeviceGetMaxPcieLinkWidth(const int * /*device*/, unsigned *width) {
    *width = 16;
    return 0;
}

int nvmlDeviceGetCurrPcieLinkWidth(const int *device, unsigned *width) {
    *width = is_slow(device) ? 8 : 16;
    return 0;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(const int *device, unsigned long long *reasons) {
    constexpr unsigned IDLE = 0x1;
    constexpr unsigned HEAT = 0x20;
    *reasons = is_slow(device) ? HEAT : IDLE;
    return 0;
}

// The slow GPU has one more error each time that it is asked.
int nvmlDeviceGetNvLinkErrorCounter(const int *device, unsigned link, int counter,
                                    unsigned long long *value) {
    static unsigned long long errors = 0;
    *value = is_slow(device) && link == 0 && counter == 0 ? ++errors : 0;
    return link < 4 ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetPciInfo_v3(const int *device, PciInfo *pci) {
    sim::require(started > 0 && device != nullptr, "the handle is live");
    *pci = {{}, 0, unsigned(0x1a + *device), 0, 0, 0, {}};
    std::snprintf(pci->bus_id.data(), pci->bus_id.size(), "00000000:%02X:00.0", pci->bus);
    return 0;
}

int nvmlDeviceGetGpuFabricInfo(const int *device, FabricInfo *info) {
    sim::require(started > 0 && device != nullptr, "the handle is live");
    const long state = sim::number("SIM_FABRIC_STATE", sim::number("SIM_CLIQUES", 0) > 0 ? 3 : 0);
    // A GPU that is in no fabric has a UUID of zeros, and that is all that NCCL 2.21 looks at.
    const unsigned char cluster = state > 0 ? 0xab : 0;
    *info = {{cluster}, 0, clique_of(device), static_cast<unsigned char>(state)};
    return 0;
}

// Only NCCL calls the rest.

int nvmlInit() { return nvmlInit_v2(); }

const char *nvmlErrorString(int /*status*/) { return "Not Supported"; }

int nvmlDeviceGetCount(unsigned *count) { return nvmlDeviceGetCount_v2(count); }

int nvmlDeviceGetHandleByIndex(unsigned index, int **device) {
    return nvmlDeviceGetHandleByIndex_v2(index, device);
}

int nvmlDeviceGetHandleByPciBusId(const char *bus_id, int **device) {
    const long bus = std::strtol(std::strchr(bus_id, ':') + 1, nullptr, 16);
    return nvmlDeviceGetHandleByIndex_v2(bus - 0x1a, device);
}

int nvmlDeviceGetIndex(const int *device, int *index) {
    *index = *device;
    return 0;
}

int nvmlDeviceGetCudaComputeCapability(const int * /*device*/, int *major, int *minor) {
    *major = int(sim::number("SIM_GPU_GENERATION", 9));
    *minor = 0;
    return 0;
}

int nvmlDeviceGetP2PStatus(const int *device, const int *peer, int /*capability*/, int *status) {
    constexpr int DISABLED = 5;
    const long island = sim::number("SIM_PEERS", 16);
    *status = *device / island == *peer / island ? 0 : DISABLED;
    return 0;
}

int nvmlDeviceGetGpuFabricInfoV(const int *device, VersionedFabricInfo *versioned) {
    versioned->health = sim::number("SIM_FABRIC_HEALTH", 0);
    return nvmlDeviceGetGpuFabricInfo(device, &versioned->info);
}

int nvmlDeviceGetFieldValues() { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkCapability() { return NOT_SUPPORTED; }
int nvmlDeviceGetPlatformInfo() { return NOT_SUPPORTED; }
}
