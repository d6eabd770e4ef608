// A stand-in for libnvidia-ml.so.1.

#include <cstdio>

#include "settings.h"

namespace {
bool started = false;
}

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
}
