// A strict stand-in for libnccl.so.2, compiled against the real nccl.h. SIM_NCCL_VERSION decides
// which symbols it has.

#include <pthread.h>
#include <unistd.h>

#include <cstring>
#include <thread>
#include <utility>

#include "nccl_log.h"

using sim::defer;
using sim::Kind;
using sim::log;
using sim::require;
using std::to_string;

namespace {

// What the open group has collected. As in NCCL, handles are written only when it ends.
struct Group {
    int depth = 0;
    std::vector<std::function<ncclResult_t()>> deferred;
    std::map<std::pair<ncclComm_t, cudaStream_t>, std::vector<sim::Call>> calls;
};
thread_local Group group;
thread_local std::set<ncclComm_t> driven;
const char *last_error = "";

ncclResult_t fail(ncclResult_t status, const char *reason) {
    last_error = reason;
    return status;
}

ncclResult_t submit(const char *name, sim::Call call, ncclComm_t comm, cudaStream_t stream) {
    require(comm != nullptr, "a communicator is used only after its group has ended");
    require(call.root >= 0 && call.root < comm->ranks, "the root or peer is a rank");
    require(call.type < ncclFloat8e4m3 || SIM_NCCL_VERSION >= 22400, "the release has the type");
    driven.insert(comm);
    require(group.depth > 0 || driven.size() == 1,
            "one thread's calls for several GPUs are grouped");
    sim::check_buffers(*comm, call);
    if (call.op >= ncclNumOps) {
        const auto [type, scalar] = comm->premultipliers.at(call.op);
        require(type == call.type, "a PreMulSum is used with its own type");
        call.premultiplier = scalar;
    }
    const auto offset =
        reinterpret_cast<uintptr_t>(call.kind == Kind::Send ? call.send : call.receive) % 4096;
    log(comm->rank, name + (" count " + to_string(call.count)) + " offset " + to_string(offset) +
                        " depth " + to_string(group.depth));
    sim::log_operation(*comm, name, call.count * sim::width(call.type));
    if (sim::fault("call-error", comm->rank)) {
        return fail(ncclSystemError, "planted call error");
    }
    ncclGroupStart();
    group.calls[{comm, stream}].push_back(call);
    return ncclGroupEnd();
}

ncclResult_t meet_peers(ncclComm &comm) {
    std::set<std::string> gpus;
    for (int peer = 0; peer < comm.ranks; peer++) {
        const std::string path = comm.folder + "/rank-" + to_string(peer);
        sim::wait_for(path, "every rank joins the communicator");
        const std::string gpu = sim::read_file(path);
        if (!gpus.insert(gpu).second) {
            return fail(ncclInvalidUsage, "Duplicate GPU detected");
        }
        comm.hosts.push_back(gpu.substr(0, gpu.find(' ')));
    }
    sim::log_init(comm);
    return ncclSuccess;
}

} // namespace

void sim::log(int rank, const std::string &line) {
    trace(line);
    info("COLL", rank, line);
}

bool sim::is_grouped() { return group.depth > 0; }

ncclResult_t sim::defer(std::function<ncclResult_t()> action) {
    ncclGroupStart();
    group.deferred.push_back(std::move(action));
    return ncclGroupEnd();
}

void sim::wait_for(const std::string &path, const char *rule) {
    for (int waited_ms = 0; !exists(path); waited_ms++) {
        require(waited_ms < 60000, rule);
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
}

ncclResult_t ncclGetVersion(int *version) {
    *version = int(sim::number("SIM_NCCL_VERSION", SIM_NCCL_VERSION));
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t /*result*/) { return "simulated failure"; }

const char *ncclGetLastError(ncclComm_t /*comm*/) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    const std::string folder = sim::text("SIM_FOLDER", "/tmp") + "/nccl-XXXXXX";
    std::snprintf(uniqueId->internal, sizeof uniqueId->internal, "%s", folder.c_str());
    return mkdtemp(uniqueId->internal) != nullptr ? ncclSuccess
                                                  : fail(ncclSystemError, "no folder");
}

ncclResult_t ncclGroupStart() {
    group.depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    require(group.depth > 0, "a group is open");
    if (--group.depth > 0) {
        return ncclSuccess;
    }
    const Group ended = std::exchange(group, {});
    for (const auto &action : ended.deferred) {
        if (const ncclResult_t status = action(); status != ncclSuccess) {
            return status;
        }
    }
    for (const auto &[target, calls] : ended.calls) {
        sim::enqueue(target.first->device, target.second, sim::transfer(target.first, calls));
    }
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    // As the EFA plugin does. posix_spawn runs no such handler.
    pthread_atfork([] { require(false, "a process with registered memory never forks"); }, nullptr,
                   nullptr);
    // Apart from the three that nccl-tests sets, every field must be as the header's macro has it.
    ncclConfig_t expected = NCCL_CONFIG_INITIALIZER;
    expected.CTAPolicy = config->CTAPolicy;
    expected.maxP2pPeers = config->maxP2pPeers;
    expected.nvlinkCentricSched = 1;
    const size_t fields = offsetof(ncclConfig_t, nvlsHostMode) + sizeof(int);
    require(std::memcmp(config, &expected, fields) == 0, "the config is initialised");
    require(rank >= 0 && rank < nranks, "the rank is in range");
    log(rank, "ncclCommInitRankConfig policy " + to_string(config->CTAPolicy) + " peers " +
                  to_string(config->maxP2pPeers) + " thread " +
                  (gettid() == getpid() ? "main" : "other"));
    if (sim::fault("init-error", rank)) {
        sim::warn("Error while creating shared memory segment /dev/shm/nccl-x");
        return fail(ncclSystemError, "planted init error");
    }
    const ncclComm joined{commId.internal, rank, nranks, sim::current_device()};
    const std::string path = joined.folder + "/rank-" + to_string(rank);
    require(!sim::exists(path), "a rank joins once");
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    sim::write_file(path, sim::text("NCCL_HOSTID", host) + " " + sim::uuid_of(joined.device));
    return defer([=] {
        *comm = new ncclComm(joined);
        return meet_peers(**comm);
    });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    driven.erase(comm);
    require(comm->registrations.empty() && comm->premultipliers.empty(),
            "a communicator ends bare");
    log(comm->rank, "ncclCommDestroy");
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    const bool lost = sim::fault("async-error", comm->rank);
    *asyncError = lost ? fail(ncclRemoteError, "planted lost connection") : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
    require(residence == ncclScalarHostImmediate, "the scalar is in host memory");
    uint64_t bits = 0;
    std::memcpy(&bits, scalar, sim::width(datatype));
    *op = ncclRedOp_t(ncclNumOps + comm->sequence["op"]++);
    comm->premultipliers[*op] = {datatype, bits};
    return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
    require(comm->premultipliers.erase(op) == 1, "the op is live");
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    return submit(__func__, {Kind::AllReduce, sendbuff, recvbuff, count, datatype, op, 0}, comm,
                  stream);
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, {Kind::Reduce, sendbuff, recvbuff, count, datatype, op, root}, comm,
                  stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
    return submit(__func__, {Kind::ReduceScatter, sendbuff, recvbuff, recvcount, datatype, op, 0},
                  comm, stream);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return submit(__func__, {Kind::Broadcast, sendbuff, recvbuff, count, datatype, ncclSum, root},
                  comm, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, {Kind::AllGather, sendbuff, recvbuff, sendcount, datatype, ncclSum, 0},
                  comm, stream);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, {Kind::Send, sendbuff, nullptr, count, datatype, ncclSum, peer}, comm,
                  stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, {Kind::Recv, nullptr, recvbuff, count, datatype, ncclSum, peer}, comm,
                  stream);
}

#if SIM_NCCL_VERSION >= 21901
ncclResult_t ncclMemAlloc(void **ptr, size_t size) {
    sim::trace(__func__);
    const CUresult status = cuMemAlloc(reinterpret_cast<CUdeviceptr *>(ptr), size);
    return status == CUDA_SUCCESS ? ncclSuccess : fail(ncclUnhandledCudaError, "out of memory");
}

ncclResult_t ncclMemFree(void *ptr) {
    cuMemFree(reinterpret_cast<CUdeviceptr>(ptr));
    return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle) {
    sim::memory(comm->device, reinterpret_cast<CUdeviceptr>(buff), size);
    log(comm->rank, __func__);
    return defer([=] {
        comm->registrations.insert(*handle = buff);
        return ncclSuccess;
    });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle) {
    require(comm->registrations.erase(handle) == 1, "the registration is live");
    return ncclSuccess;
}
#endif

#if SIM_NCCL_VERSION >= 22803
ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, {Kind::AlltoAll, sendbuff, recvbuff, count, datatype, ncclSum, 0}, comm,
                  stream);
}

ncclResult_t ncclGather(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, {Kind::Gather, sendbuff, recvbuff, count, datatype, ncclSum, root},
                  comm, stream);
}

ncclResult_t ncclScatter(const void *sendbuff, void *recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream) {
    return submit(__func__, {Kind::Scatter, sendbuff, recvbuff, count, datatype, ncclSum, root},
                  comm, stream);
}
#endif
