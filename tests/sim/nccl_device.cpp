// The simulated NCCL's windows and device communicators. A window is a file that peers map.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <list>
#include <numeric>
#include <random>
#include <thread>

#include "nccl_log.h"
#include "nic.h"

#if SIM_NCCL_VERSION >= 22703
using sim::require;
using std::to_string;

namespace {

// Memory of which each rank has one part.
class Shared {
  public:
    Shared(ncclComm &comm, size_t bytes, void *own)
        : comm(comm), bytes(bytes),
          name(comm.folder + "/window-" + to_string(comm.sequence["window"]++) + "-") {
        sim::write_file(name + to_string(comm.rank),
                        own != nullptr ? std::string(static_cast<char *>(own), bytes)
                                       : std::string(bytes, 0));
        parts[comm.rank] = map(comm.rank, own);
    }

    char *of(int rank) {
        const auto [part, is_new] = parts.try_emplace(rank);
        return is_new ? part->second = map(rank, nullptr) : part->second;
    }

    ncclComm &comm;
    const size_t bytes;
    // What has been made known to the driver.
    std::set<char *> lent{};

  private:
    char *map(int rank, void *at) {
        const std::string path = name + to_string(rank);
        sim::wait_for(path, "every rank makes the window");
        const int file = open(path.c_str(), O_RDWR);
        require(size_t(lseek(file, 0, SEEK_END)) == bytes, "a window has one size on all ranks");
        void *data = mmap(at, bytes, PROT_READ | PROT_WRITE,
                          MAP_SHARED | (at != nullptr ? MAP_FIXED : 0), file, 0);
        close(file);
        return static_cast<char *>(data);
    }

    std::string name;
    std::map<int, char *> parts{};
};

Shared &shared(ncclWindow_t window) {
    require(window != nullptr, "a window is used only if NCCL has made it");
    return *reinterpret_cast<Shared *>(window);
}

int team_size(const ncclComm &comm) {
    int size = comm.ranks;
    for (int rank = 1; rank < comm.ranks && !sim::is_one_clique(); rank++) {
        size = comm.hosts[rank] != comm.hosts[rank - 1] ? std::gcd(size, rank) : size;
    }
    return size;
}

// SIM_GIN is the best that the hardware has. EFA-GDA has to be asked for.
ncclGinType_t gin_type(const ncclComm &comm) {
    const long best = sim::number("SIM_GIN", 0);
    const bool is_proxied =
        sim::fault("proxy", comm.rank) || (best == 5 && sim::number("NCCL_GIN_TYPE", 0) != 5);
    return is_proxied ? NCCL_GIN_TYPE_PROXY : ncclGinType_t(best);
}

bool has_windows(const ncclComm &comm) {
    return sim::number("NCCL_P2P_DISABLE", 0) == 0 &&
           (team_size(comm) == comm.ranks || gin_type(comm) != NCCL_GIN_TYPE_NONE);
}

// It delivers puts late and in any order, and reads a source as late as it may.
class UnorderedNic final : public sim::Nic {
  public:
    // Fewer than was hinted at.
    static constexpr int CONTEXTS = 3;

    UnorderedNic(ncclComm &comm, int signals, int stride)
        : signals(signals), stride(stride),
          counters(comm, sizeof(uint64_t) * CONTEXTS * signals, nullptr), random(comm.rank),
          thread([this](const std::stop_token &stop) { work(stop); }) {}

    void post(const Put &put) override {
        const std::lock_guard lock(mutex);
        const ncclComm &comm = counters.comm;
        require(put.peer >= 0 && put.peer < comm.ranks && (put.peer - comm.rank) % stride == 0,
                "a put goes to a rank that is connected");
        Flight flight{put.context, nullptr, nullptr, put.bytes,
                      counter(put.peer, put.context, put.signal)};
        if (put.to != nullptr) {
            require(put.bytes > 0 && put.to_offset + put.bytes <= shared(put.to).bytes &&
                        put.from_offset + put.bytes <= shared(put.from).bytes,
                    "a put stays in its windows");
            flight.to = shared(put.to).of(put.peer) + put.to_offset;
            flight.from = shared(put.from).of(comm.rank) + put.from_offset;
            sim::trace("put " + to_string(comm.rank) + " " + to_string(put.peer) + " " +
                       to_string(put.bytes));
        }
        if (put.to == nullptr || !sim::fault("lose", comm.rank)) {
            flights.push_back(std::move(flight));
        }
    }

    uint64_t signal(int context, unsigned signal) override {
        const std::lock_guard lock(mutex);
        return std::atomic_ref(*counter(counters.comm.rank, context, signal));
    }

    void flush(int context) override {
        const std::lock_guard lock(mutex);
        for (Flight &flight : flights) {
            if (flight.context == context) {
                flight.read();
            }
        }
    }

  private:
    struct Flight {
        int context;
        char *to;
        const char *from;
        size_t bytes;
        uint64_t *signal;
        std::string data{};

        void read() {
            if (from != nullptr) {
                data.assign(std::exchange(from, nullptr), bytes);
            }
        }
    };

    uint64_t *counter(int rank, int context, unsigned signal) {
        require(context < CONTEXTS && signal < unsigned(signals),
                "the context and the signal exist");
        return reinterpret_cast<uint64_t *>(counters.of(rank)) + size_t(context) * signals + signal;
    }

    void work(const std::stop_token &stop) {
        for (bool is_idle = false; !is_idle || !stop.stop_requested();) {
            std::this_thread::sleep_for(std::chrono::microseconds(200));
            const std::lock_guard lock(mutex);
            if (!(is_idle = flights.empty())) {
                const auto flight = std::next(flights.begin(), long(random() % flights.size()));
                flight->read();
                if (flight->bytes > sizeof(unsigned) &&
                    sim::fault("flip-put", counters.comm.rank)) {
                    flight->data[1] ^= sim::FLIPPED_BIT;
                }
                flight->data.copy(flight->to, flight->bytes);
                std::atomic_ref(*flight->signal)++;
                flights.erase(flight);
            }
        }
    }

    int signals, stride;
    Shared counters;
    std::mutex mutex{};
    std::list<Flight> flights{};
    std::minstd_rand random;
    std::jthread thread;
};

} // namespace

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win,
                                    int winFlags) {
    require(reinterpret_cast<uintptr_t>(buff) % NCCL_WIN_REQUIRED_ALIGNMENT == 0,
            "a window is aligned");
    require((winFlags == NCCL_WIN_COLL_SYMMETRIC || winFlags == NCCL_WIN_STRICT_ORDERING) &&
                sim::is_grouped(),
            "windows are symmetric or strict, and grouped");
    sim::memory(comm->device, reinterpret_cast<CUdeviceptr>(buff), size);
    sim::log(comm->rank, __func__);
    auto *window = has_windows(*comm) ? new Shared(*comm, size, buff) : nullptr;
    return sim::defer([=] {
        if (window != nullptr) {
            comm->registrations.insert(window);
        }
        *win = reinterpret_cast<ncclWindow_t>(window);
        return ncclSuccess;
    });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
    require(comm->registrations.erase(win) == 1, "the registration is live");
    for (char *address : shared(win).lent) {
        sim::take_back(address);
    }
    delete &shared(win);
    return ncclSuccess;
}
#endif

#if SIM_NCCL_VERSION >= 22902
ncclTeam_t ncclTeamLsa(ncclComm_t comm) {
    return {team_size(*comm), comm->rank % team_size(*comm), 1};
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *props) {
    require(props->magic == NCCL_API_MAGIC && props->size == sizeof *props &&
                props->version <= sim::number("SIM_NCCL_VERSION", SIM_NCCL_VERSION),
            "the properties are initialised, and not newer than the library");
    props->deviceApiSupport = has_windows(*comm);
    props->multimemSupport = sim::number("SIM_MULTICAST", 1) != 0;
    props->railedGinType = gin_type(*comm);
    props->ginType = sim::number("SIM_GIN_RAILED", 0) != 0 ? NCCL_GIN_TYPE_NONE : gin_type(*comm);
    return ncclSuccess;
}

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int lsaRank,
                                     void **outPtr) {
    Shared &memory = shared(window);
    const ncclTeam team = ncclTeamLsa(&memory.comm);
    require(lsaRank >= 0 && lsaRank < team.nRanks && offset == 0, "the peer is of the team");
    char *part = memory.of(memory.comm.rank - team.rank + lsaRank);
    if (lsaRank != team.rank && memory.lent.insert(part).second) {
        sim::lend(memory.comm.device, part, memory.bytes, {});
    }
    *outPtr = part;
    return ncclSuccess;
}

ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void **outPtr) {
    Shared &memory = shared(window);
    require(memory.comm.sequence["multimem"] > 0 && offset == 0, "all ranks have set multimem up");
    std::vector<char *> replicas(memory.comm.ranks);
    for (int rank = 0; rank < memory.comm.ranks; rank++) {
        replicas[rank] = memory.of(rank);
    }
    *outPtr = mmap(nullptr, memory.bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memory.lent.insert(static_cast<char *>(*outPtr));
    sim::lend(memory.comm.device, static_cast<char *>(*outPtr), memory.bytes, replicas);
    return ncclSuccess;
}

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements_t *reqs,
                               ncclDevComm_t *outDevComm) {
    // 2.31.2 copies `size` bytes into a struct of 120.
    require(reqs->magic == NCCL_API_MAGIC && reqs->size <= 120 && reqs->version == SIM_NCCL_VERSION,
            "the requirements fit every release, and are for this one's kernels");
    require(has_windows(*comm) && sim::is_grouped(),
            "a device communicator has windows, and is grouped");
    ncclDevCommRequirements_t needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    std::memcpy(&needs, reqs, reqs->size);
    comm->sequence["multimem"] += needs.lsaMultimem ? 1 : 0;
    ncclDevComm made{};
    made.rank = comm->rank;
    made.nRanks = comm->ranks;
    if (needs.ginConnectionType != NCCL_GIN_CONNECTION_NONE) {
        const bool is_railed = needs.ginConnectionType == NCCL_GIN_CONNECTION_RAIL;
        require(gin_type(*comm) != NCCL_GIN_TYPE_NONE &&
                    (is_railed || sim::number("SIM_GIN_RAILED", 0) == 0),
                "the network has those connections");
        require(!needs.ginStrongSignalsRequired && !needs.ginVaSignalsRequired &&
                    needs.ginQueueDepth == 0,
                "only what every backend has is required");
        made.ginNetDeviceTypes[0] = gin_type(*comm);
        made.ginContextCount = std::min(needs.ginContextCount, UnorderedNic::CONTEXTS);
        sim::Nic *nic =
            new UnorderedNic(*comm, needs.ginSignalCount, is_railed ? team_size(*comm) : 1);
        made.ginHandles[0] = nic;
    }
    return sim::defer([=] {
        comm->registrations.insert(outDevComm);
        *outDevComm = made;
        return ncclSuccess;
    });
}

ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm_t *devComm) {
    require(comm->registrations.erase(const_cast<ncclDevComm_t *>(devComm)) == 1,
            "the device communicator is live");
    delete static_cast<sim::Nic *>(devComm->ginHandles[0]);
    return ncclSuccess;
}
#endif
