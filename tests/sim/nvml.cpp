// A stand-in for libnvidia-ml.so.1, with one GPU in an NVLink fabric.

#include <array>
#include <cstdio>

#include "settings.h"

namespace {
bool started = false;
int gpu = 0;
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
    started = true;
    return 0;
}

int nvmlShutdown() {
    started = false;
    return 0;
}

int nvmlSystemGetDriverVersion(char *version, unsigned int length) {
    sim::require(started, "NVML has been started");
    std::snprintf(version, length, "0.0-simulated");
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 1;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **device) {
    sim::require(started && index == 0, "the GPU is there");
    *device = &gpu;
    return 0;
}

int nvmlDeviceGetPciInfo_v3(const int *device, PciInfo *pci) {
    sim::require(started && device == &gpu, "the handle is live");
    *pci = {{}, 0, 0x1a, 0, 0, 0, {}};
    return 0;
}

int nvmlDeviceGetGpuFabricInfo(const int *device, FabricInfo *info) {
    sim::require(started && device == &gpu, "the handle is live");
    *info = {{0xab}, 0, 7, static_cast<unsigned char>(sim::number("SIM_FABRIC_STATE", 0))};
    return 0;
}
}
