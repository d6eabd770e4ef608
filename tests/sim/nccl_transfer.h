// How the layer in front of NCCL moves bytes: each message is a file.
#pragma once

#include <nccl.h>

#include <map>
#include <vector>

#include "driver.h"

namespace sim {

// What the layer knows of a communicator.
struct Comm {
    // The start of the paths of its messages.
    std::string prefix;
    int rank;
    int ranks;
    int device;
    // The scalar of each live PreMulSum.
    std::map<int, uint64_t> premultipliers{};
    int registrations = 0;
    // Messages so far, by the start of their name.
    std::map<std::string, long> sequence{};
    // In the order of their making, which is the same on every rank.
    std::vector<ncclWindow_t> windows{};
};

// Null unless a call of the layer made it. Only such a communicator's bytes are moved.
Comm *comm_of(ncclComm_t handle);

// If the real call has succeeded, the action runs when the outermost group has ended.
ncclResult_t when_done(ncclResult_t status, std::function<void()> action);

enum class Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    AlltoAll,
    Send,
    Recv
};

struct Call {
    Kind kind;
    const void *send;
    void *receive;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    // Or the peer.
    int root;
    uint64_t premultiplier = 0;
};

size_t width(ncclDataType_t type);

// Ends the process unless the call's buffers are valid.
void check_buffers(const Comm &comm, const Call &call);

// The calls of one group run side by side: all inputs are read before any output is written.
Work transfer(Comm *comm, const std::vector<Call> &calls);

} // namespace sim
