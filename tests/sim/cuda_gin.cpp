// kernels/gin.cu, unchanged, on the CPU. Its view of NCCL has only what EFA-GDA has.

#include <nccl_device/host.h>

#include <atomic>

#include <nccl_device/gin/proxy/gin_proxy_device_host_common.h>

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

// The GPU's end of NCCL's own proxy: a descriptor for each put, in a queue for each peer.
class ProxyNic final : public sim::Nic {
  public:
    explicit ProxyNic(void *handle) : contexts(static_cast<ncclGinProxyGpuCtx_t *>(handle)) {}

    void post(const Put &put) override {
        ncclGinProxyGpuCtx_t &queues = contexts[put.context];
        ncclGinProxyGfdShort_t words{};
        words.qword[ncclGinProxyGfdHeader].header.version = NCCL_GIN_PROXY_GFD_VERSION;
        words.qword[ncclGinProxyGfdHeader].header.size = put.bytes;
        words.qword[ncclGinProxyGfdHeaderExt].headerExt.op =
            ncclGinProxyOpPut | ncclGinProxyOpWithSignalInc;
        words.qword[ncclGinProxyGfdSrcOff].srcOff.srcOff = put.from_offset;
        words.qword[ncclGinProxyGfdSrcHandle].srcHandle.srcHandle = uintptr_t(put.from);
        words.qword[ncclGinProxyGfdDstOff].dstOff.dstOff = put.to_offset;
        words.qword[ncclGinProxyGfdDstHandle].dstHandle.dstHandle = uintptr_t(put.to);
        words.qword[ncclGinProxyGfdCompletion].completion.signalId = put.signal;
        words.qword[ncclGinProxyGfdCompletion].completion.signalValLow = 1;
        const uint32_t index = queues.pis[put.peer]++;
        while (index - std::atomic_ref(queues.cis[put.peer]) >= queues.queueSize) {
            sched_yield();
        }
        void *slot = &queues.queues[put.peer * queues.queueSize + index % queues.queueSize];
        // The lowest bit says that a word is there, and the proxy looks at the first word first.
        for (int word = ncclGinProxyGfdShortQwords; word-- > 0;) {
            std::atomic_ref(static_cast<uint64_t *>(slot)[word]) = words.qword[word].raw | 1;
        }
    }

    uint64_t signal(int context, unsigned signal) override {
        return std::atomic_ref(contexts[context].signals[signal]);
    }

    void flush(int context) override {
        for (int peer = 0; peer < contexts[context].nranks; peer++) {
            while (std::atomic_ref(contexts[context].cis[peer]) != contexts[context].pis[peer]) {
                sched_yield();
            }
        }
    }

  private:
    ncclGinProxyGpuCtx_t *contexts;
};

// It reads the real library's device communicator and windows, as NCCL's own device code does.
class ncclGin {
  public:
    ncclGin(const ncclDevComm &comm, int index)
        : comm(comm), connection(index % comm.ginConnectionCount),
          context(index / comm.ginConnectionCount), proxy(comm.ginHandles[connection]) {
        sim::require(unsigned(index) < comm.ginContextCount, "the context exists");
    }

    void put(ncclTeam /*world*/, int peer, ncclWindow_t to, size_t to_offset, ncclWindow_t from,
             size_t from_offset, size_t bytes, ncclGin_WeakSignalInc action) const {
        sim::require(bytes > 0, "a put is not empty");
        sim::trace("put " + std::to_string(comm.rank) + " " + std::to_string(peer) + " " +
                   std::to_string(bytes));
        if (!sim::fault("lose", comm.rank)) {
            nic().post({context, connected(peer), region(to, to_offset, bytes),
                        region(from, from_offset, bytes), to->ginOffset4K * 4096UL + to_offset,
                        from->ginOffset4K * 4096UL + from_offset, bytes, checked(action.signal)});
        }
    }

    void signal(ncclTeam /*world*/, int peer, ncclGin_WeakSignalInc action) const {
        nic().post({context, connected(peer), nullptr, nullptr, 0, 0, 0, checked(action.signal)});
    }

    [[nodiscard]] uint64_t readSignal(ncclGinSignal_t signal, int bits) const {
        return nic().signal(context, checked(signal)) & ((uint64_t{1} << bits) - 1);
    }

    [[nodiscard]] ncclResult_t flush(ncclCoopThread /*coop*/, int /*order*/,
                                     ncclGin_None /*descriptor*/, uint64_t /*cycles*/) const {
        nic().flush(context);
        return ncclSuccess;
    }

  private:
    [[nodiscard]] sim::Nic &nic() const {
        return comm.ginNetDeviceTypes[connection] == NCCL_GIN_TYPE_PROXY
                   ? proxy
                   : *static_cast<sim::Nic *>(comm.ginHandles[connection]);
    }

    [[nodiscard]] int connected(int peer) const {
        sim::require(peer >= 0 && peer < comm.nRanks &&
                         (peer - comm.rank) % comm.ginContextStride == 0,
                     "a put goes to a rank that is connected");
        return peer / comm.ginConnectionStride;
    }

    [[nodiscard]] unsigned checked(ncclGinSignal_t signal) const {
        sim::require(signal < unsigned(comm.ginSignalCount), "the signal exists");
        return signal;
    }

    // Windows have one size on all ranks, so this rank's part shows whether the range fits.
    void *region(ncclWindow_t window, size_t offset, size_t bytes) const {
        const char *own =
            window->lsaFlatBase + (uint64_t{window->stride4G} * window->lsaRank << 32);
        sim::memory(sim::running_device, reinterpret_cast<CUdeviceptr>(own), offset + bytes);
        const size_t backend = size_t{comm.backendIndex} * window->numSegments;
        return backend == 0 ? window->ginWinsDefaultBackend[connection]
                            : window->ginMultiSegmentWins[backend].ginWins[connection];
    }

    const ncclDevComm &comm;
    int connection, context;
    mutable ProxyNic proxy;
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
