// How the simulated NCCL moves bytes: each message is a file in the communicator's folder.
#pragma once

#include <nccl.h>

#include <map>
#include <set>
#include <vector>

#include "driver.h"

struct ncclComm {
    std::string folder;
    int rank;
    int ranks;
    int device;
    // Of each rank.
    std::vector<std::string> hosts{};
    // The type and scalar of each live PreMulSum.
    std::map<int, std::pair<ncclDataType_t, uint64_t>> premultipliers{};
    std::set<void *> registrations{};
    // Messages so far, by the start of their name.
    std::map<std::string, long> sequence{};
};

namespace sim {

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
void check_buffers(const ncclComm &comm, const Call &call);

// The calls of one group run side by side: all inputs are read before any output is written.
Work transfer(ncclComm *comm, const std::vector<Call> &calls);

bool is_grouped();
// Until the outermost group ends.
ncclResult_t defer(std::function<ncclResult_t()> action);
void wait_for(const std::string &path, const char *rule);

void write_file(const std::string &path, const std::string &contents);
std::string read_file(const std::string &path);
bool exists(const std::string &path);

} // namespace sim
