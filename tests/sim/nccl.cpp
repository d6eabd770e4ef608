// A layer in front of NVIDIA's libnccl.so.2. Each call goes to the real library first, under its
// profiling name, which accepts or refuses it, connects and logs. Since no kernel of NCCL's runs
// here, the layer then moves the bytes, and it plants faults.
//
// A function that is not defined here is found in the real library. SIM_NCCL_VERSION leaves out
// those that the release lacks.

#include <pthread.h>

#include <algorithm>
#include <cstring>

#include "files.h"
#include "nccl_transfer.h"

using sim::Kind;
using sim::require;
using std::to_string;

namespace {

// What the open group has collected. NCCL writes handles only when it ends.
struct Group {
    int depth = 0;
    std::vector<std::function<void()>> deferred;
    std::map<std::pair<sim::Comm *, cudaStream_t>, std::vector<sim::Call>> calls;
};
thread_local Group group;
// The GPU of each communicator that this thread has used.
thread_local std::map<ncclComm_t, int> driven;
std::map<ncclComm_t, sim::Comm> comms;
const char *planted_error = nullptr;

// For timing the host's side alone. The data is then wrong.
const bool IS_IDLE = sim::number("SIM_IDLE", 0) != 0;

ncclResult_t fail(ncclResult_t status, const char *reason) {
    planted_error = reason;
    return status;
}

ncclResult_t finish_group(ncclResult_t status) {
    if (group.depth > 0) {
        return status;
    }
    const Group ended = std::exchange(group, {});
    if (status != ncclSuccess && status != ncclInProgress) {
        return status;
    }
    for (const auto &action : ended.deferred) {
        action();
    }
    for (const auto &[target, calls] : ended.calls) {
        sim::enqueue(target.first->device, target.second, sim::transfer(target.first, calls));
    }
    return status;
}

template <typename Real>
ncclResult_t submit(const char *name, sim::Call call, ncclComm_t handle, cudaStream_t stream,
                    Real real) {
    sim::Comm *comm = IS_IDLE ? nullptr : sim::comm_of(handle);
    if (comm == nullptr) {
        return real();
    }
    driven[handle] = comm->device;
    const auto is_same_gpu = [&](const auto &other) { return other.second == comm->device; };
    require(group.depth > 0 || std::ranges::all_of(driven, is_same_gpu),
            "one thread's calls for several GPUs are grouped");
    sim::check_buffers(*comm, call);
    const auto offset =
        reinterpret_cast<uintptr_t>(call.kind == Kind::Send ? call.send : call.receive) % 4096;
    sim::trace(name + (" count " + to_string(call.count)) + " offset " + to_string(offset) +
               " depth " + to_string(group.depth));
    if (sim::fault("call-error", comm->rank)) {
        return fail(ncclSystemError, "planted call error");
    }
    const ncclResult_t status = real();
    if (status == ncclSuccess) {
        if (call.op >= ncclNumOps) {
            call.premultiplier = comm->premultipliers.at(call.op);
        }
        group.calls[{comm, stream}].push_back(call);
    }
    return finish_group(status);
}

[[maybe_unused]] ncclResult_t count_registration(const char *name, ncclComm_t handle, void **result,
                                                 ncclResult_t status) {
    sim::trace(name);
    return sim::when_done(status, [=] {
        if (sim::Comm *comm = sim::comm_of(handle); comm != nullptr && *result != nullptr) {
            comm->registrations++;
        }
    });
}

[[maybe_unused]] ncclResult_t count_release(ncclComm_t handle, ncclResult_t status) {
    if (sim::Comm *comm = sim::comm_of(handle)) {
        comm->registrations--;
    }
    return status;
}

// All its ranks must give the same prefix, and no other communicator's.
ncclResult_t adopt(ncclResult_t status, ncclComm_t *made, const std::string &prefix) {
    return sim::when_done(status, [=] {
        sim::Comm comm{prefix, 0, 0, 0};
        if (*made != nullptr) {
            pncclCommUserRank(*made, &comm.rank);
            pncclCommCount(*made, &comm.ranks);
            pncclCommCuDevice(*made, &comm.device);
            const sim::Lock lock(sim::mutex);
            comms.insert_or_assign(*made, comm);
        }
    });
}

std::string prefix_of(const ncclUniqueId &id) {
    const std::string_view bytes(id.internal, sizeof id.internal);
    return sim::in_folder("nccl-" + to_string(std::hash<std::string_view>()(bytes)));
}

std::string next_child(ncclComm_t parent, const std::string &kind) {
    sim::Comm *known = sim::comm_of(parent);
    require(known != nullptr, "a parent is live");
    return known->prefix + "-" + kind + to_string(known->sequence[kind]++);
}

} // namespace

sim::Comm *sim::comm_of(ncclComm_t handle) {
    const Lock lock(mutex);
    const auto found = comms.find(handle);
    return found != comms.end() ? &found->second : nullptr;
}

ncclResult_t sim::when_done(ncclResult_t status, std::function<void()> action) {
    if (status == ncclSuccess || status == ncclInProgress) {
        group.deferred.push_back(std::move(action));
    }
    return finish_group(status);
}

ncclResult_t ncclGetVersion(int *version) {
    const ncclResult_t status = pncclGetVersion(version);
    *version = int(sim::number("SIM_NCCL_VERSION", *version));
    return status;
}

const char *ncclGetLastError(ncclComm_t comm) {
    return planted_error != nullptr ? planted_error : pncclGetLastError(comm);
}

ncclResult_t ncclGroupStart() {
    group.depth++;
    return pncclGroupStart();
}

ncclResult_t ncclGroupEnd() {
    require(group.depth-- > 0, "a group is open");
    return finish_group(pncclGroupEnd());
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    // As the EFA plugin does. posix_spawn runs no such handler.
    pthread_atfork([] { require(false, "a process with registered memory never forks"); }, nullptr,
                   nullptr);
    const ncclConfig_t unset = NCCL_CONFIG_INITIALIZER;
    const ncclConfig_t &given = config != nullptr ? *config : unset;
    sim::trace("ncclCommInitRankConfig policy " + to_string(given.CTAPolicy) + " peers " +
               to_string(given.maxP2pPeers) + " thread " +
               (gettid() == getpid() ? "main" : "other"));
    if (sim::fault("init-error", rank)) {
        return fail(ncclSystemError, "planted init error");
    }
    const sim::Comm joined{prefix_of(commId), rank, nranks, sim::current_device_or_first()};
    return sim::when_done(pncclCommInitRankConfig(comm, nranks, commId, rank, config), [=] {
        const sim::Lock lock(sim::mutex);
        comms.insert_or_assign(*comm, joined);
    });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm,
                           ncclConfig_t *config) {
    return adopt(pncclCommSplit(comm, color, key, newcomm, config), newcomm,
                 next_child(comm, "split") + "-color" + to_string(color));
}

#if SIM_NCCL_VERSION >= 22304
ncclResult_t ncclCommInitRankScalable(ncclComm_t *newcomm, int nranks, int myrank, int nId,
                                      ncclUniqueId *commIds, ncclConfig_t *config) {
    sim::trace(__func__ + (" roots " + to_string(nId)) + " share " +
               to_string(config != nullptr ? config->splitShare : 0));
    if (sim::fault("init-error", myrank)) {
        return fail(ncclSystemError, "planted init error");
    }
    return adopt(pncclCommInitRankScalable(newcomm, nranks, myrank, nId, commIds, config), newcomm,
                 prefix_of(*commIds));
}
#endif

#if SIM_NCCL_VERSION >= 22703
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excludeRanksList, int excludeRanksCount,
                            ncclComm_t *newcomm, ncclConfig_t *config, int shrinkFlags) {
    sim::trace(__func__ + (" flags " + to_string(shrinkFlags)));
    return adopt(
        pncclCommShrink(comm, excludeRanksList, excludeRanksCount, newcomm, config, shrinkFlags),
        newcomm, next_child(comm, "shrink"));
}
#endif

#if SIM_NCCL_VERSION >= 22902
ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId *uniqueId, int rank,
                          ncclComm_t *newcomm, ncclConfig_t *config) {
    // Old and new ranks share neither a parent nor an id, so grows to each size are counted.
    static std::map<int, int> grows;
    return adopt(
        pncclCommGrow(comm, nRanks, uniqueId, rank, newcomm, config), newcomm,
        sim::in_folder("nccl-grown" + to_string(nRanks) + "-" + to_string(grows[nRanks]++)));
}
#endif

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    sim::trace(__func__);
    if (const sim::Comm *known = sim::comm_of(comm)) {
        require(known->registrations == 0 && known->premultipliers.empty(),
                "a communicator ends bare");
        const sim::Lock lock(sim::mutex);
        comms.erase(comm);
    }
    driven.erase(comm);
    return pncclCommDestroy(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    sim::trace(__func__);
    driven.erase(comm);
    {
        const sim::Lock lock(sim::mutex);
        comms.erase(comm);
    }
    return pncclCommAbort(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    const ncclResult_t status = pncclCommGetAsyncError(comm, asyncError);
    if (const sim::Comm *known = sim::comm_of(comm);
        known != nullptr && sim::fault("async-error", known->rank)) {
        *asyncError = fail(ncclRemoteError, "planted lost connection");
    }
    return status;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
    const ncclResult_t status = pncclRedOpCreatePreMulSum(op, scalar, datatype, residence, comm);
    if (sim::Comm *known = sim::comm_of(comm); known != nullptr && status == ncclSuccess) {
        require(residence == ncclScalarHostImmediate, "the scalar is in host memory");
        std::memcpy(&(known->premultipliers[*op] = 0), scalar, sim::width(datatype));
    }
    return status;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
    if (sim::Comm *known = sim::comm_of(comm)) {
        known->premultipliers.erase(op);
    }
    return pncclRedOpDestroy(op, comm);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    return submit(
        __func__, {Kind::AllReduce, sendbuff, recvbuff, count, datatype, op, 0}, comm, stream,
        [&] { return pncclAllReduce(sendbuff, recvbuff, count, datatype, op, comm, stream); });
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    return submit(
        __func__, {Kind::Reduce, sendbuff, recvbuff, count, datatype, op, root}, comm, stream,
        [&] { return pncclReduce(sendbuff, recvbuff, count, datatype, op, root, comm, stream); });
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
    return submit(__func__, {Kind::ReduceScatter, sendbuff, recvbuff, recvcount, datatype, op, 0},
                  comm, stream, [&] {
                      return pncclReduceScatter(sendbuff, recvbuff, recvcount, datatype, op, comm,
                                                stream);
                  });
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return submit(
        __func__, {Kind::Broadcast, sendbuff, recvbuff, count, datatype, ncclSum, root}, comm,
        stream,
        [&] { return pncclBroadcast(sendbuff, recvbuff, count, datatype, root, comm, stream); });
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, {Kind::AllGather, sendbuff, recvbuff, sendcount, datatype, ncclSum, 0},
                  comm, stream, [&] {
                      return pncclAllGather(sendbuff, recvbuff, sendcount, datatype, comm, stream);
                  });
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, {Kind::Send, sendbuff, nullptr, count, datatype, ncclSum, peer}, comm,
                  stream, [&] { return pncclSend(sendbuff, count, datatype, peer, comm, stream); });
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, {Kind::Recv, nullptr, recvbuff, count, datatype, ncclSum, peer}, comm,
                  stream, [&] { return pncclRecv(recvbuff, count, datatype, peer, comm, stream); });
}

#if SIM_NCCL_VERSION >= 21901
ncclResult_t ncclMemAlloc(void **ptr, size_t size) {
    sim::trace(__func__);
    const ncclResult_t status = pncclMemAlloc(ptr, size);
    if (status == ncclSuccess && size > 0) {
        sim::limit(reinterpret_cast<CUdeviceptr>(*ptr), size);
    }
    return status;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle) {
    return count_registration(__func__, comm, handle, pncclCommRegister(comm, buff, size, handle));
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle) {
    const ncclResult_t status = pncclCommDeregister(comm, handle);
    return handle != nullptr ? count_release(comm, status) : status;
}
#endif

#if SIM_NCCL_VERSION >= 22703
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win,
                                    int winFlags) {
    const ncclResult_t status = pncclCommWindowRegister(comm, buff, size, win, winFlags);
    return sim::when_done(
        count_registration(__func__, comm, reinterpret_cast<void **>(win), status), [=] {
            if (sim::Comm *known = sim::comm_of(comm)) {
                known->windows.push_back(*win);
            }
        });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
    const ncclResult_t status = pncclCommWindowDeregister(comm, win);
    return win != nullptr ? count_release(comm, status) : status;
}
#endif

#if SIM_NCCL_VERSION >= 22803
ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, {Kind::AlltoAll, sendbuff, recvbuff, count, datatype, ncclSum, 0}, comm,
                  stream,
                  [&] { return pncclAlltoAll(sendbuff, recvbuff, count, datatype, comm, stream); });
}

ncclResult_t ncclGather(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream) {
    return submit(
        __func__, {Kind::Gather, sendbuff, recvbuff, count, datatype, ncclSum, root}, comm, stream,
        [&] { return pncclGather(sendbuff, recvbuff, count, datatype, root, comm, stream); });
}

ncclResult_t ncclScatter(const void *sendbuff, void *recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream) {
    return submit(
        __func__, {Kind::Scatter, sendbuff, recvbuff, count, datatype, ncclSum, root}, comm, stream,
        [&] { return pncclScatter(sendbuff, recvbuff, count, datatype, root, comm, stream); });
}
#endif
