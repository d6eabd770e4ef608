// The host's one-sided calls. NCCL accepts or refuses each, and the layer then moves the bytes:
// straight into a peer that NVLink reaches, and otherwise with the signal, which is a file.

#include <algorithm>
#include <cstring>

#include "files.h"
#include "nccl_transfer.h"

// Its own header needs a CUDA compiler.
extern "C" ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer,
                                                 void **pointer);

using sim::require;
using std::to_string;

namespace {

// What a signal's file starts with. Any data follows.
struct Destination {
    size_t window;
    size_t offset;
};

std::string next_signal(sim::Comm &comm, const char *role, int from, int to, int context) {
    const std::string route =
        "-put-" + to_string(from) + "-" + to_string(to) + "-" + to_string(context);
    return comm.prefix + route + "-" + to_string(comm.sequence[role + route]++);
}

char *checked(const sim::Comm &comm, const void *address, size_t bytes) {
    return sim::memory(comm.device, reinterpret_cast<CUdeviceptr>(address), bytes);
}

char *own_part(ncclComm_t handle, Destination to, size_t bytes) {
    const sim::Comm &comm = *sim::comm_of(handle);
    void *start = nullptr;
    pncclWinGetUserPtr(handle, comm.windows.at(to.window), &start);
    return checked(comm, static_cast<char *>(start) + to.offset, bytes);
}

void receive(ncclComm_t handle, const std::string &path) {
    const std::string signal = sim::await_file(path, "the signal has come");
    unlink(path.c_str());
    Destination to = {};
    std::memcpy(&to, signal.data(), sizeof to);
    if (const size_t bytes = signal.size() - sizeof to; bytes > 0) {
        signal.copy(own_part(handle, to, bytes), bytes, sizeof to);
    }
}

} // namespace

ncclResult_t ncclPutSignal(const void *localbuff, size_t count, ncclDataType_t datatype, int peer,
                           ncclWindow_t peerWin, size_t peerWinOffset, int sigIdx, int ctx,
                           unsigned int flags, ncclComm_t comm, cudaStream_t stream) {
    sim::Comm *known = sim::comm_of(comm);
    const size_t bytes = count * sim::width(datatype);
    const auto window = std::ranges::find(known->windows, peerWin);
    require(window != known->windows.end(), "a put goes to a window of its communicator");
    const Destination to = {size_t(window - known->windows.begin()), peerWinOffset};
    // Windows are alike on every rank.
    own_part(comm, to, bytes);
    const char *from = checked(*known, localbuff, bytes);
    void *near = nullptr;
    ncclGetPeerDevicePointer(peerWin, peerWinOffset, peer, &near);
    sim::trace("ncclPutSignal count " + to_string(count) + " context " + to_string(ctx));

    const sim::Work put = [=] {
        std::string data(from, sim::fault("drop", known->rank) ? 0 : bytes);
        if (const size_t at = sim::FLIPPED_ELEMENT * sim::width(datatype);
            sim::fault("flip", known->rank) && at < data.size()) {
            data[at] ^= sim::FLIPPED_BIT;
        }
        if (near != nullptr) {
            data.copy(static_cast<char *>(near), data.size());
            data.clear();
        }
        sim::write_file(next_signal(*known, "out", known->rank, peer, ctx),
                        {reinterpret_cast<const char *>(&to), sizeof to}, data);
        return true;
    };
    return sim::when_done(pncclPutSignal(localbuff, count, datatype, peer, peerWin, peerWinOffset,
                                         sigIdx, ctx, flags, comm, stream),
                          [=] { sim::enqueue(known->device, stream, put); });
}

ncclResult_t ncclWaitSignal(int nDesc, ncclWaitSignalDesc_t *signalDescs, ncclComm_t comm,
                            cudaStream_t stream) {
    sim::Comm *known = sim::comm_of(comm);
    const std::vector signals(signalDescs, signalDescs + nDesc);
    sim::trace("ncclWaitSignal signals " + to_string(nDesc));

    const sim::Work wait = [=, awaited = std::vector<std::string>()]() mutable {
        // Signals are numbered when the stream gets here, since a graph does so many times.
        if (awaited.empty()) {
            for (const ncclWaitSignalDesc_t &signal : signals) {
                for (int repeat = 0; repeat < signal.opCnt; repeat++) {
                    awaited.push_back(
                        next_signal(*known, "in", signal.peer, known->rank, signal.ctx));
                }
            }
        }
        if (!std::ranges::all_of(awaited, sim::exists)) {
            return false;
        }
        for (const std::string &path : awaited) {
            receive(comm, path);
        }
        return true;
    };
    return sim::when_done(pncclWaitSignal(nDesc, signalDescs, comm, stream),
                          [=] { sim::enqueue(known->device, stream, wait); });
}
