// Two plugins for NCCL that carry puts between processes: one for GIN, whose puts kernels post, and
// one for RMA, which NCCL's own proxy drives. Both are in version 14 of their interfaces.

#include <fcntl.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <utility>

#include "files.h"
#include "machine.h"
#include "nic.h"
#include "plugin.h"

using sim::nothing;
using sim::OK;
using sim::require;
using std::to_string;

namespace {

constexpr int PROXY = 2;

// The ranks of a connection.
struct Team {
    std::string prefix;
    int rank;
    int regions = 0;
};

// Memory of which each rank of a team has registered one part.
class Region {
  public:
    Region(Team &team, void *data, size_t bytes)
        : local(static_cast<char *>(data)), prefix(team.prefix + to_string(team.regions++) + "-") {
        const Part part = {getpid(), local, bytes};
        sim::write_file(prefix + to_string(team.rank),
                        {reinterpret_cast<const char *>(&part), sizeof part});
    }

    void write(int rank, size_t offset, const void *data, size_t bytes) {
        transfer(process_vm_writev, rank, offset, const_cast<void *>(data), bytes);
    }

    // Several senders may add to one counter.
    void add(int rank, size_t offset, uint64_t amount) {
        part_of(rank);
        const int file = open((prefix + to_string(rank)).c_str(), O_RDONLY | O_CLOEXEC);
        flock(file, LOCK_EX);
        uint64_t value = 0;
        transfer(process_vm_readv, rank, offset, &value, sizeof value);
        value += amount;
        write(rank, offset, &value, sizeof value);
        close(file);
    }

    char *const local;

  private:
    struct Part {
        int64_t pid;
        char *data;
        size_t bytes;
    };

    Part part_of(int rank) {
        const std::lock_guard lock(mutex);
        const auto [part, is_new] = parts.try_emplace(rank);
        if (is_new) {
            sim::await_file(prefix + to_string(rank), "every rank registers the memory")
                .copy(reinterpret_cast<char *>(&part->second), sizeof(Part));
        }
        return part->second;
    }

    void transfer(decltype(process_vm_readv) call, int rank, size_t offset, void *data,
                  size_t bytes) {
        const Part part = part_of(rank);
        require(offset + bytes <= part.bytes, "a put stays in its region");
        const iovec here = {data, bytes};
        const iovec there = {part.data + offset, bytes};
        // A peer that has ended takes nothing more.
        require(call(pid_t(part.pid), &here, 1, &there, 1, 0) == ssize_t(bytes) || errno == ESRCH,
                "a region outlives the puts to it");
    }

    std::string prefix;
    std::mutex mutex{};
    std::map<int, Part> parts{};
};

// It delivers puts late and in any order, and reads a source as late as it may.
class UnorderedNic final : public sim::Nic {
  public:
    UnorderedNic(Team &team, int contexts, int signals)
        : signals(signals), values(size_t(contexts) * signals),
          counters(team, values.data(), sizeof(uint64_t) * values.size()), random(team.rank),
          thread([this](const std::stop_token &stop) { work(stop); }) {}

    void post(const Put &put) override {
        const std::lock_guard lock(mutex);
        flights.push_back({put});
    }

    uint64_t signal(int context, unsigned signal) override {
        return std::atomic_ref(values.at(size_t(context) * signals + signal));
    }

    void flush(int context) override {
        const std::lock_guard lock(mutex);
        for (Flight &flight : flights) {
            if (flight.put.context == context) {
                flight.read();
            }
        }
    }

  private:
    struct Flight {
        Put put;
        std::string data{};

        void read() {
            if (const auto *from = static_cast<Region *>(std::exchange(put.from, nullptr))) {
                data.assign(from->local + put.from_offset, put.bytes);
            }
        }
    };

    void deliver(Flight &flight) {
        const Put &put = flight.put;
        flight.read();
        if (put.bytes > sizeof(unsigned) && sim::process_fault("flip-put")) {
            flight.data[1] ^= sim::FLIPPED_BIT;
        }
        if (put.to != nullptr) {
            static_cast<Region *>(put.to)->write(put.peer, put.to_offset, flight.data.data(),
                                                 put.bytes);
        }
        counters.add(put.peer, sizeof(uint64_t) * (put.context * signals + put.signal), 1);
    }

    void work(const std::stop_token &stop) {
        for (bool is_idle = false; !is_idle || !stop.stop_requested();) {
            std::this_thread::sleep_for(std::chrono::microseconds(200));
            const std::lock_guard lock(mutex);
            if (!(is_idle = flights.empty())) {
                const auto flight = std::next(flights.begin(), long(random() % flights.size()));
                deliver(*flight);
                flights.erase(flight);
            }
        }
    }

    int signals;
    std::vector<uint64_t> values;
    Region counters;
    std::mutex mutex{};
    std::list<Flight> flights{};
    std::minstd_rand random;
    std::jthread thread;
};

struct Properties {
    const char *name, *pci_path;
    uint64_t guid;
    int pointers, is_registration_global, forces_flush, mbit_s, port;
    float latency;
    int max_comms, max_receives, device_type, device_version;
    int physical_count;
    std::array<int, 8> physical;
    size_t max_pair_bytes, max_collective_bytes;
    int max_requests;
    int16_t rail, plane;
};

struct DeviceHandle {
    int type, version;
    void *handle;
    size_t bytes;
    int needs_progress;
};

struct GinContext {
    UnorderedNic nic;
    DeviceHandle handle;
};

struct GinConfig {
    int signals, counters, contexts;
};

// SIM_GIN is the best that the hardware has. EFA-GDA has to be asked for.
int gin_type() {
    const long best = sim::number("SIM_GIN", 0);
    const bool is_proxied =
        sim::process_fault("proxy") || (best == 5 && sim::number("NCCL_GIN_TYPE", 0) != 5);
    return best > 0 && is_proxied ? PROXY : int(best);
}

int count_gin_devices(int *count) {
    *count = gin_type() > PROXY ? 1 : 0;
    return OK;
}

// Over verbs NCCL has RMA of its own, but the stand-in for verbs carries nothing.
int count_rma_devices(int *count) {
    *count = gin_type() > 0 || !sim::usable_nics(false).empty() ? 1 : 0;
    return OK;
}

int describe(int type, Properties *properties) {
    *properties = {"puts0",   nullptr, 0xf0,   sim::HOST_AND_GPU_POINTERS,
                   1,         0,       400000, 1,
                   0,         65536,   1,      type,
                   0,         1,       {},     1UL << 30,
                   1UL << 30, 1,       -1,     -1};
    return OK;
}

int describe_gin(int /*device*/, Properties *properties) {
    return describe(gin_type(), properties);
}
int describe_rma(int /*device*/, Properties *properties) { return describe(PROXY, properties); }

// EFA-GDA has neither strong signals nor signals at addresses. NCCL's own kernels ask for them.
int describe_signals(bool *supported) {
    supported[0] = supported[1] = gin_type() != 5;
    return OK;
}

int listen(void * /*plugin*/, int /*device*/, char *address, void **listener) {
    static std::atomic<int> serial = 0;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    std::snprintf(address, 64, "puts-%d-%d-", getpid(), serial++);
    *listener = &serial;
    return OK;
}

int connect(void * /*plugin*/, char **addresses, int /*ranks*/, int rank, void * /*listener*/,
            Team **team) {
    *team = new Team{sim::in_folder(addresses[0]), rank};
    return OK;
}

template <typename Object> int destroy(Object *object) {
    delete object;
    return OK;
}

int register_memory(Team *team, void *data, size_t bytes, int /*type*/, uint64_t /*flags*/,
                    Region **region) {
    *region = new Region(*team, data, bytes);
    return OK;
}

int register_for_kernels(Team *team, void *data, size_t bytes, int /*type*/, uint64_t /*flags*/,
                         Region **region, Region **on_device) {
    *on_device = *region = new Region(*team, data, bytes);
    return OK;
}

// A region is never deleted, since a late put may still name it.
int deregister() { return OK; }

int create_gin_context(Team *team, const GinConfig *config, GinContext **context,
                       DeviceHandle **handle) {
    *context = new GinContext{{*team, config->contexts, config->signals}, {}};
    (*context)->handle = {gin_type(), 0, static_cast<sim::Nic *>(&(*context)->nic), 0, 0};
    *handle = &(*context)->handle;
    return OK;
}

int create_rma_context(Team *team, void * /*config*/, Team **context) {
    *context = team;
    return OK;
}

int put(Team *team, int /*context*/, uint64_t from_offset, Region *from, size_t bytes,
        uint64_t to_offset, Region *to, uint32_t rank, void **request) {
    if (bytes > 0) {
        to->write(int(rank), to_offset, from->local + from_offset, bytes);
    }
    *request = team;
    return OK;
}

int put_and_signal(Team *team, int context, uint64_t from_offset, Region *from, size_t bytes,
                   uint64_t to_offset, Region *to, uint32_t rank, uint64_t signal_offset,
                   Region *signals, uint64_t amount, uint32_t operation, bool /*is_strong*/,
                   void **request) {
    constexpr uint32_t INCREMENT = 1;
    put(team, context, from_offset, from, bytes, to_offset, to, rank, request);
    signals->add(int(rank), signal_offset, operation == INCREMENT ? 1 : amount);
    return OK;
}

int test(Team * /*team*/, void * /*request*/, int *is_done) {
    *is_done = 1;
    return OK;
}

int last_error(void * /*context*/, bool *has_error) {
    *has_error = false;
    return OK;
}

} // namespace

extern "C" {
sim::Entry ncclGinPlugin_v14[] = {"SimulatedGin",
                                  /*init*/ nothing,
                                  count_gin_devices,
                                  describe_signals,
                                  describe_gin,
                                  listen,
                                  connect,
                                  create_gin_context,
                                  register_for_kernels,
                                  /*regMrSymDmaBuf*/ nullptr,
                                  deregister,
                                  destroy<GinContext>,
                                  destroy<Team>,
                                  /*closeListen*/ nothing,
                                  /*ginProgress*/ nothing,
                                  last_error,
                                  /*finalize*/ nothing};

sim::Entry ncclRmaPlugin_v14[] = {"SimulatedRma",
                                  /*init*/ nothing,
                                  count_rma_devices,
                                  describe_rma,
                                  listen,
                                  connect,
                                  create_rma_context,
                                  register_memory,
                                  /*regMrSymDmaBuf*/ nullptr,
                                  deregister,
                                  /*destroyContext*/ nothing,
                                  destroy<Team>,
                                  /*closeListen*/ nothing,
                                  put,
                                  put_and_signal,
                                  /*iget*/ nullptr,
                                  /*iflush*/ nullptr,
                                  test,
                                  /*rmaProgress*/ nothing,
                                  last_error,
                                  /*finalize*/ nothing};
}
