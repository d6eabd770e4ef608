// A stand-in for libnvidia-ml.so.1. It lists one GPU, and finds any of the driver's by its UUID.

#include <unistd.h>

#include <array>
#include <cstdio>

#include "settings.h"

namespace {
int started = 0;
std::array<int, 8> gpus = {0, 1, 2, 3, 4, 5, 6, 7};
constexpr int NOT_SUPPORTED = 3;

bool is_slow(const int *device) {
    sim::require(started > 0, "NVML has been started");
    return *device == sim::number("SIM_SLOW_GPU", -1);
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
    *count = 1;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **device) {
    sim::require(started > 0 && index == 0, "the GPU is there");
    *device = gpus.data();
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
    *pci = {{}, 0, 0x1a, 0, 0, 0, {}};
    return 0;
}

int nvmlDeviceGetGpuFabricInfo(const int *device, FabricInfo *info) {
    sim::require(started > 0 && device != nullptr, "the handle is live");
    *info = {{0xab},
             0,
             unsigned(7 + *device / sim::number("SIM_CLIQUE_SIZE", 8)),
             static_cast<unsigned char>(sim::number("SIM_FABRIC_STATE", 0))};
    return 0;
}
}
