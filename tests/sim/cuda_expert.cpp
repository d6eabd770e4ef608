// kernels/expert.cu, unchanged, on the CPU.

#include "checked.h"

#include "../../kernels/expert.cu" // NOLINT(bugprone-suspicious-include)

namespace {

sim::Work in_turn(const sim::Launch &launch, const std::function<void()> &thread) {
    sim::require(launch.threads % WARP == 0, "a block is whole warps");
    return sim::on(launch.device, [=] {
        sim::each_thread(launch, thread);
        return true;
    });
}

const sim::Kernels registered = {
    {"route", sim::launcher(route, in_turn)},
    {"arrange", sim::launcher(arrange, in_turn)},
    {"fan_out", sim::launcher(fan_out, in_turn)},
    {"fold", sim::launcher(fold, in_turn)},
};

} // namespace
