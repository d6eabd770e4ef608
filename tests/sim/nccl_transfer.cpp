#include "nccl_transfer.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstring>
#include <fstream>
#include <sstream>

namespace sim {
namespace {

// Arithmetic in an element's own type, written apart from busbw's so that each checks the other.
struct Format {
    int bytes;
    // 0 for an integer.
    int mantissa;
    bool is_signed;

    [[nodiscard]] int bias() const { return (1 << (8 * bytes - 2 - mantissa)) - 1; }
    [[nodiscard]] uint64_t sign() const { return uint64_t{1} << (8 * bytes - 1); }

    [[nodiscard]] long double decode(uint64_t bits) const {
        const bool negative = is_signed && (bits & sign()) != 0;
        if (mantissa == 0) {
            return static_cast<long double>(bits) - (negative ? 2.0L * sign() : 0);
        }
        const int exponent = int((bits & ~sign()) >> mantissa);
        const uint64_t one = uint64_t{1} << mantissa;
        const uint64_t digits = bits % one + (exponent > 0 ? one : 0);
        return std::ldexp((negative ? -1.0L : 1.0L) * digits,
                          std::max(exponent, 1) - bias() - mantissa);
    }

    // Overflow saturates. Only timed loops, whose results nobody reads, get that far.
    [[nodiscard]] uint64_t encode(long double value) const {
        const long double size = std::fabs(value);
        if (mantissa == 0) {
            const auto whole =
                uint64_t(std::min(size, is_signed ? sign() - 1.0L : 2.0L * sign() - 1));
            return (value < 0 ? 0 - whole : whole) & (2 * sign() - 1);
        }
        const int exponent =
            std::clamp(size == 0 ? 0 : std::ilogb(size) + bias(), 1, 2 * bias() + 1);
        const long double digits = std::nearbyint(std::ldexp(size, mantissa + bias() - exponent));
        const long double bits =
            std::min(std::ldexp(exponent - 1.0L, mantissa) + digits, sign() - 1.0L);
        return uint64_t(bits) | (std::signbit(value) ? sign() : 0);
    }

    template <typename Change> void each(std::string &data, Change change) const {
        for (size_t at = 0; at < data.size(); at += bytes) {
            const uint64_t bits = encode(change(get(data, at), at));
            std::memcpy(&data[at], &bits, bytes);
        }
    }

    [[nodiscard]] long double get(const std::string &data, size_t at) const {
        uint64_t bits = 0;
        std::memcpy(&bits, &data[at], bytes);
        return decode(bits);
    }
};

Format format(ncclDataType_t type) {
    const std::array<Format, ncclNumTypes> formats = {{
        {1, 0, true},
        {1, 0, false},
        {4, 0, true},
        {4, 0, false},
        {8, 0, true},
        {8, 0, false},
        {2, 10, true},
        {4, 23, true},
        {8, 52, true},
        {2, 7, true},
        {1, 3, true},
        {1, 2, true},
    }};
    return formats.at(type);
}

bool reduces(const Call &call) { return call.kind <= Kind::ReduceScatter; }

// A floating average is a sum of inputs that were multiplied by a rounded 1/n.
void premultiply(const Call &call, int ranks, std::string &data) {
    const Format type = format(call.type);
    if (call.op >= ncclNumOps || (call.op == ncclAvg && type.mantissa > 0)) {
        const auto factor =
            type.decode(call.op == ncclAvg ? type.encode(1.0L / ranks) : call.premultiplier);
        type.each(data, [&](long double value, size_t) { return value * factor; });
    }
}

std::string reduce(const Call &call, std::vector<std::string> inputs, int first) {
    const Format type = format(call.type);
    std::rotate(inputs.begin(), inputs.begin() + first, inputs.end());
    std::string total = inputs[0];
    for (size_t rank = 1; rank < inputs.size(); rank++) {
        type.each(total, [&](long double a, size_t at) {
            const long double b = type.get(inputs[rank], at);
            return call.op == ncclProd  ? a * b
                   : call.op == ncclMax ? std::max(a, b)
                   : call.op == ncclMin ? std::min(a, b)
                                        : a + b;
        });
    }
    if (call.op == ncclAvg && type.mantissa == 0) {
        type.each(total, [&](long double sum, size_t) { return std::trunc(sum / inputs.size()); });
    }
    return total;
}

bool sends(const Call &call, int from, int to) {
    const bool from_root = call.kind == Kind::Broadcast || call.kind == Kind::Scatter;
    const bool to_root = call.kind == Kind::Reduce || call.kind == Kind::Gather;
    return (!from_root || from == call.root) && (!to_root || to == call.root);
}

bool reads_a_block_each(const Call &call) {
    return call.kind == Kind::ReduceScatter || call.kind == Kind::Scatter ||
           call.kind == Kind::AlltoAll;
}

bool writes_a_block_each(const Call &call) {
    return call.kind == Kind::AllGather || call.kind == Kind::Gather || call.kind == Kind::AlltoAll;
}

char *checked(const ncclComm &comm, const void *pointer, size_t bytes) {
    return memory(comm.device, reinterpret_cast<CUdeviceptr>(pointer), bytes);
}

// Both ends must agree on it.
std::string signature(const Call &call) {
    std::ostringstream text;
    text << call.count << ' ' << call.type << ' ';
    if (call.kind < Kind::Send) {
        text << int(call.kind) << ' ' << std::min(call.op, ncclNumOps) << ' ' << call.root;
    }
    return text.str() + ';';
}

class Transfer {
  public:
    Transfer(ncclComm *comm, std::vector<Call> calls) : comm(comm), calls(std::move(calls)) {}

    bool operator()() {
        if (fault("hang", comm->rank) || fault("async-error", comm->rank)) {
            return false;
        }
        if (awaited.empty()) {
            for (const Call &call : calls) {
                post(call);
            }
        }
        for (; delivered < calls.size(); delivered++) {
            if (!std::ranges::all_of(awaited[delivered], exists)) {
                return false;
            }
            deliver(calls[delivered], awaited[delivered]);
            const long delay = fault("slow", comm->rank) ? number("SIM_DELAY_US", 0) : 0;
            end = std::max(end, Clock::now()) + std::chrono::microseconds(delay);
        }
        // As in NCCL, a send is not over until it has been received.
        return std::ranges::none_of(posted, exists) && Clock::now() >= end;
    }

  private:
    using Clock = std::chrono::steady_clock;

    std::string next_message(const Call &call, const char *role, int from, int to) {
        const std::string route = (call.kind < Kind::Send ? "/all-" : "/pair-") +
                                  std::to_string(from) + "-" + std::to_string(to);
        return comm->folder + route + "-" + std::to_string(comm->sequence[role + route]++);
    }

    void post(const Call &call) {
        const size_t bytes = call.count * width(call.type);
        awaited.emplace_back();
        for (int peer = 0; peer < comm->ranks; peer++) {
            if (call.kind >= Kind::Send && peer != call.root) {
                continue;
            }
            if (call.kind != Kind::Send) {
                awaited.back().push_back(next_message(call, "in", peer, comm->rank));
            }
            if (call.kind == Kind::Recv) {
                continue;
            }
            std::string data;
            if (sends(call, comm->rank, peer)) {
                const size_t skip = reads_a_block_each(call) ? peer * bytes : 0;
                data.assign(checked(*comm, call.send, skip + bytes) + skip, bytes);
                premultiply(call, comm->ranks, data);
            }
            posted.push_back(next_message(call, "out", comm->rank, peer));
            write_file(posted.back(), signature(call) + data);
        }
    }

    void deliver(const Call &call, const std::vector<std::string> &messages) {
        std::vector<std::string> inputs;
        std::string output;
        for (const std::string &path : messages) {
            const std::string message = read_file(path);
            unlink(path.c_str());
            require(message.starts_with(signature(call)), "ranks make matching calls");
            output += inputs.emplace_back(message.substr(signature(call).size()));
        }
        if (output.empty() || fault("drop", comm->rank)) {
            return;
        }
        if (reduces(call)) {
            output = reduce(call, inputs, comm->rank);
        }
        if (const size_t at = FLIPPED_ELEMENT * width(call.type);
            fault("flip", comm->rank) &&
            output.size() > std::max<size_t>(at, number("SIM_FLIP_ABOVE", 0))) {
            output[at] ^= FLIPPED_BIT;
        }
        output.copy(checked(*comm, call.receive, output.size()), output.size());
    }

    ncclComm *comm;
    std::vector<Call> calls;
    std::vector<std::vector<std::string>> awaited;
    std::vector<std::string> posted;
    size_t delivered = 0;
    Clock::time_point end;
};

} // namespace

size_t width(ncclDataType_t type) { return format(type).bytes; }

void check_buffers(const ncclComm &comm, const Call &call) {
    if (call.kind >= Kind::Send) {
        checked(comm, call.kind == Kind::Send ? call.send : call.receive,
                call.count * width(call.type));
        return;
    }
    const size_t block = call.count * width(call.type);
    const size_t read = reads_a_block_each(call) ? block * comm.ranks : block;
    const size_t written = writes_a_block_each(call) ? block * comm.ranks : block;
    const char *send = checked(comm, call.send, read);
    const char *receive = checked(comm, call.receive, written);
    const bool apart = send + read <= receive || receive + written <= send;
    const bool in_place = send + (read > written ? comm.rank * block : 0) ==
                          receive + (written > read ? comm.rank * block : 0);
    require(apart || in_place, "buffers are apart, or in place as NCCL defines it");
}

Work transfer(ncclComm *comm, const std::vector<Call> &calls) { return Transfer(comm, calls); }

void write_file(const std::string &path, const std::string &contents) {
    std::ofstream(path + ".draft") << contents;
    require(std::rename((path + ".draft").c_str(), path.c_str()) == 0, "the folder is writable");
}

std::string read_file(const std::string &path) {
    std::ostringstream contents;
    contents << std::ifstream(path).rdbuf();
    return contents.str();
}

bool exists(const std::string &path) { return access(path.c_str(), F_OK) == 0; }

} // namespace sim
