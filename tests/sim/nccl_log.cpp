#include "nccl_log.h"

#include <unistd.h>

#include <set>

namespace sim {
namespace {

using std::to_string;

bool has(const std::string &text, const std::string &part) {
    return text.find(part) != std::string::npos;
}

// Through C's stdout, whose flushing NCCL leaves to the program.
void print(const std::string &before, int device, const std::string &line) {
    static std::FILE *const named = std::fopen(text("NCCL_DEBUG_FILE").c_str(), "w");
    std::fprintf(named != nullptr ? named : stdout, "%ssim:%d:%d [%d] %s\n", before.c_str(),
                 getpid(), gettid(), device, line.c_str());
    if (named != nullptr) {
        std::fflush(named);
    }
}

// SIM_NET is the machine's fabric. NCCL takes it only if the process was set up for it.
std::string network(int rank) {
    const std::string fabric = text("SIM_NET", "Socket");
    // The loader knows only the path that the process started with.
    const std::string at_start = read_file("/proc/self/environ");
    const bool works = fabric == "Libfabric" ? has(at_start, "/opt/amazon/ofi-nccl/lib")
                       : fabric == "gIB"
                           ? has(at_start, "/usr/local/gib/lib64") && text("NCCL_NET") == "gIB"
                           : number("NCCL_IB_DISABLE", 0) == 0;
    if (!works || fault("fallback", rank) || text("NCCL_NET") == "Socket") {
        return "Socket";
    }
    return fabric == "RoCE" ? "IB" : fabric;
}

} // namespace

bool is_one_clique() {
    return number("SIM_CLIQUES", 0) == 1 && number("NCCL_MNNVL_ENABLE", 1) != 0;
}

void info(const char *subsystem, int rank, const std::string &line) {
    const std::string wanted = text("NCCL_DEBUG_SUBSYS", "INIT,BOOTSTRAP,ENV");
    if (text("NCCL_DEBUG") == "INFO" && (has(wanted, subsystem) || wanted == "ALL") &&
        !fault("silent", rank)) {
        print("", rank, "NCCL INFO " + line);
    }
}

void warn(const std::string &line) {
    if (text("NCCL_DEBUG") == "INFO" || text("NCCL_DEBUG") == "WARN") {
        print("\n[2026-01-01 00:00:00] ", 0, "init.cc:1 NCCL WARN " + line);
    }
}

void log_init(const ncclComm &comm) {
    const auto say = [&](const std::string &line) { info("INIT", comm.rank, line); };
    const std::string name = network(comm.rank);
    say("NCCL version 2.32.7+simulated");
    if (name == "Libfabric") {
        say("NET/OFI Selected provider is " + text("SIM_PROVIDER", "efa") +
            ", fabric is efa (found 4 nics)");
    } else if (name == "IB") {
        say("NET/IB : Using [0]mlx5_0:1/" + text("SIM_NET") + " [RO]; OOB eth0:192.0.2.1<0>");
    }
    say("Using network " + name);
    if (fault("warning", comm.rank)) {
        warn("Call to ibv_reg_mr failed with error Cannot allocate memory");
    }
    const long cliques = number("SIM_CLIQUES", 0);
    if (cliques > 0) {
        say("MNNVL busId 0x1 fabric UUID a1.b2 cliqueId 0x" +
            to_string(comm.rank * cliques / comm.ranks) + " state 3");
    }
    const size_t nodes =
        is_one_clique() ? 1 : std::set(comm.hosts.begin(), comm.hosts.end()).size();
    say("comm 0x1 rank " + to_string(comm.rank) + " nRanks " + to_string(comm.ranks) + " nNodes " +
        to_string(nodes) + " localRanks 1 localRank 0 MNNVL " + (is_one_clique() ? "1" : "0"));
    say(std::string("NVLS multicast support is ") + (text("SIM_ALGORITHM").empty() ? "not " : "") +
        "available on dev 0");
}

void log_operation(ncclComm &comm, const std::string &name, size_t bytes) {
    if (comm.rank == 0) {
        const std::string algorithm = bytes < 1024 ? "RING" : text("SIM_ALGORITHM", "RING");
        info("TUNING", 0,
             name + ": " + to_string(bytes) + " Bytes -> Algo " + algorithm + " proto SIMPLE");
    }
    const int peer = (comm.rank + 1) % comm.ranks;
    if (comm.sequence["operations"]++ > 0 || peer == comm.rank) {
        return;
    }
    const bool is_local =
        comm.hosts[peer] == comm.hosts[comm.rank] && number("NCCL_P2P_DISABLE", 0) == 0;
    const std::string net = network(comm.rank);
    const std::string direct = net == "Socket" || fault("no-gpudirect", comm.rank) ? "" : "/GDRDMA";
    const std::string route = is_one_clique() ? "via P2P/MNNVL"
                              : is_local      ? "via P2P/CUMEM"
                                              : "[send] via NET/" + net + "/0" + direct;
    info("INIT", comm.rank,
         "Channel 00/0 : " + to_string(comm.rank) + "[0] -> " + to_string(peer) + "[0] " + route);
}

} // namespace sim
