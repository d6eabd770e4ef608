#include "nccl_transfer.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstring>
#include <list>

#include "files.h"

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

    [[nodiscard]] long double get(std::string_view data, size_t at) const {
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
std::string_view premultiplied(const Call &call, int ranks, std::string_view data,
                               std::string &room) {
    const Format type = format(call.type);
    if (call.op < ncclNumOps && (call.op != ncclAvg || type.mantissa == 0)) {
        return data;
    }
    const auto factor =
        type.decode(call.op == ncclAvg ? type.encode(1.0L / ranks) : call.premultiplier);
    type.each(room = data, [&](long double value, size_t) { return value * factor; });
    return room;
}

// The default type and op, which are the only ones that tests take to large sizes.
void add_floats(std::string &total, std::string_view more) {
    auto *sums = reinterpret_cast<float *>(total.data());
    const auto *terms = reinterpret_cast<const float *>(more.data());
    std::transform(sums, sums + total.size() / sizeof(float), terms, sums, std::plus());
}

std::string reduce(const Call &call, std::vector<std::string_view> inputs, int first) {
    const Format type = format(call.type);
    std::rotate(inputs.begin(), inputs.begin() + first, inputs.end());
    std::string total(inputs[0]);
    for (size_t rank = 1; rank < inputs.size(); rank++) {
        if (call.type == ncclFloat32 && call.op == ncclSum) {
            add_floats(total, inputs[rank]);
            continue;
        }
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

char *checked(const Comm &comm, const void *pointer, size_t bytes) {
    return bytes == 0 ? nullptr
                      : memory(comm.device, reinterpret_cast<CUdeviceptr>(pointer), bytes);
}

// Both ends must agree on it.
std::string signature(const Call &call) {
    std::ostringstream text;
    text << call.count << ' ' << call.type << ' ';
    if (call.kind < Kind::Send) {
        text << int(call.kind) << ' ' << std::min(call.op, ncclNumOps) << ' ' << call.root;
    }
    std::string padded = text.str();
    padded.resize(64);
    return padded;
}

// A message that has been taken out of the folder.
class Received {
  public:
    explicit Received(const std::string &path) {
        const int file = open(path.c_str(), O_RDONLY);
        const size_t size = lseek(file, 0, SEEK_END);
        void *data = mmap(nullptr, size, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
        bytes = {static_cast<char *>(data), size};
        close(file);
        unlink(path.c_str());
    }
    Received(const Received &) = delete;
    ~Received() { munmap(const_cast<char *>(bytes.data()), bytes.size()); }

    std::string_view bytes;
};

class Transfer {
  public:
    Transfer(Comm *comm, std::vector<Call> calls) : comm(comm), calls(std::move(calls)) {}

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
        const std::string route = (call.kind < Kind::Send ? "-all-" : "-pair-") +
                                  std::to_string(from) + "-" + std::to_string(to);
        return comm->prefix + route + "-" + std::to_string(comm->sequence[role + route]++);
    }

    void post(const Call &call) {
        const size_t bytes = call.count * width(call.type);
        awaited.emplace_back();
        // Receivers that get the same bytes get links to one file.
        std::string common;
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
            posted.push_back(next_message(call, "out", comm->rank, peer));
            std::string room;
            const auto data = [&](size_t skip) {
                const char *start = checked(*comm, call.send, skip + bytes) + skip;
                return premultiplied(call, comm->ranks, {start, bytes}, room);
            };
            if (!sends(call, comm->rank, peer)) {
                write_file(posted.back(), signature(call));
            } else if (reads_a_block_each(call)) {
                write_file(posted.back(), signature(call), data(peer * bytes));
            } else {
                if (common.empty()) {
                    write_file(common = posted.back() + ".common", signature(call), data(0));
                }
                require(link(common.c_str(), posted.back().c_str()) == 0, "the folder is writable");
            }
        }
        unlink(common.c_str());
    }

    void deliver(const Call &call, const std::vector<std::string> &messages) {
        std::list<Received> received;
        std::vector<std::string_view> inputs;
        std::string output;
        for (const std::string &path : messages) {
            const std::string_view message = received.emplace_back(path).bytes;
            require(message.starts_with(signature(call)), "ranks make matching calls");
            inputs.push_back(message.substr(signature(call).size()));
            output += reduces(call) ? "" : inputs.back();
        }
        if (reduces(call)) {
            output = reduce(call, inputs, comm->rank);
        }
        if (output.empty() || fault("drop", comm->rank)) {
            return;
        }
        if (const size_t at = FLIPPED_ELEMENT * width(call.type);
            fault("flip", comm->rank) &&
            output.size() > std::max<size_t>(at, number("SIM_FLIP_ABOVE", 0))) {
            output[at] ^= FLIPPED_BIT;
        }
        output.copy(checked(*comm, call.receive, output.size()), output.size());
    }

    Comm *comm;
    std::vector<Call> calls;
    std::vector<std::vector<std::string>> awaited;
    std::vector<std::string> posted;
    size_t delivered = 0;
    Clock::time_point end;
};

} // namespace

size_t width(ncclDataType_t type) { return format(type).bytes; }

void check_buffers(const Comm &comm, const Call &call) {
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

Work transfer(Comm *comm, const std::vector<Call> &calls) { return Transfer(comm, calls); }

} // namespace sim
