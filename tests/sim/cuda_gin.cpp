// kernels/gin.cu, unchanged, on the CPU. Its view of NCCL has only what EFA-GDA has.

#include "fibers.h"
#include "nic.h"

using std::min;

namespace cuda {
constexpr int memory_order_acquire = 0;
}

namespace {

struct ncclCoopThread {};
struct ncclGin_None {};
struct ncclGin_WeakSignalInc {
    ncclGinSignal_t signal;
};

ncclTeam ncclTeamWorld(const ncclDevComm &comm) { return {comm.nRanks, comm.rank, 1}; }

class ncclGin {
  public:
    ncclGin(const ncclDevComm &comm, int context)
        : nic(static_cast<sim::Nic *>(comm.ginHandles[0])), context(context) {}

    void put(ncclTeam /*world*/, int peer, ncclWindow_t to, size_t to_offset, ncclWindow_t from,
             size_t from_offset, size_t bytes, ncclGin_WeakSignalInc action) const {
        nic->post({context, peer, to, from, to_offset, from_offset, bytes, action.signal});
    }

    void signal(ncclTeam world, int peer, ncclGin_WeakSignalInc action) const {
        put(world, peer, nullptr, 0, nullptr, 0, 0, action);
    }

    [[nodiscard]] uint64_t readSignal(ncclGinSignal_t signal, int bits) const {
        return nic->signal(context, signal) & ((uint64_t{1} << bits) - 1);
    }

    [[nodiscard]] ncclResult_t flush(ncclCoopThread /*coop*/, int /*order*/,
                                     ncclGin_None /*descriptor*/, uint64_t /*cycles*/) const {
        nic->flush(context);
        return ncclSuccess;
    }

  private:
    sim::Nic *nic;
    int context;
};

} // namespace

#include "../../kernels/gin.cu" // NOLINT(bugprone-suspicious-include)

namespace {

void describe(const sim::Launch &launch, void **arguments) {
    const auto comm = sim::argument<CUdeviceptr>(arguments, 0);
    const auto answer = sim::argument<CUdeviceptr>(arguments, 1);
    sim::enqueue(launch.device, launch.stream, [=] {
        gin_describe(
            reinterpret_cast<ncclDevComm *>(sim::memory(launch.device, comm, sizeof(ncclDevComm))),
            reinterpret_cast<Description *>(
                sim::memory(launch.device, answer, sizeof(Description))));
        return true;
    });
}

const sim::Kernels registered = {
    {"gin_describe", describe},
    {"gin_put", sim::launcher(gin_put, sim::as_fibers)},
    {"gin_await", sim::launcher(gin_await, sim::as_fibers)},
};

} // namespace
