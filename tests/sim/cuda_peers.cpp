// kernels/peers.cu, unchanged, on the CPU.

#include <atomic>
#include <cmath>

#include "fibers.h"

namespace {

void store_release(unsigned *to, unsigned value) { std::atomic_ref(*sim::checked(to)) = value; }
unsigned load_acquire(unsigned *from) { return std::atomic_ref(*sim::checked(from)); }

// Overflow is not modelled: only timed loops, whose results nobody reads, get that far.
unsigned add_half(unsigned a, unsigned b) {
    const auto decode = [](unsigned bits) {
        const int exponent = int(bits >> 10 & 31);
        const double size =
            std::ldexp((bits & 1023) + (exponent > 0 ? 1024 : 0), std::max(exponent, 1) - 25);
        return (bits & 0x8000) != 0 ? -size : size;
    };
    const double sum = decode(a) + decode(b);
    const int exponent = sum == 0 ? 1 : std::clamp(std::ilogb(sum) + 15, 1, 30);
    const auto digits = unsigned(std::nearbyint(std::ldexp(std::fabs(sum), 25 - exponent)));
    return ((((exponent - 1) << 10) + digits) & 0x7fff) | (sum < 0 ? 0x8000 : 0);
}

unsigned add_halves(unsigned a, unsigned b) {
    return add_half(a, b) | add_half(a >> 16, b >> 16) << 16;
}

template <typename Word> std::vector<char *> replicas(const Word *at) {
    const auto address = reinterpret_cast<CUdeviceptr>(at);
    sim::require(address % sizeof(Word) == 0, "words are aligned");
    return sim::replicas(sim::running_device, address, sizeof(Word));
}

template <typename Number> Number multicast_load(const Number *from) {
    Number sum = 0;
    for (const char *replica : replicas(from)) {
        sum += *reinterpret_cast<const Number *>(replica);
    }
    return sum;
}

template <> uint4 multicast_load(const uint4 *from) {
    replicas(from);
    const auto lane = [=](int index) {
        return __float_as_uint(multicast_load(reinterpret_cast<const float *>(from) + index));
    };
    return {lane(0), lane(1), lane(2), lane(3)};
}

template <typename Word> void multicast_store(Word *to, Word value) {
    for (char *replica : replicas(to)) {
        *reinterpret_cast<Word *>(replica) = value;
    }
}

} // namespace

#include "../../kernels/peers.cu" // NOLINT(bugprone-suspicious-include)

namespace {

const sim::Kernels registered = {
    {"barrier", sim::launcher(barrier, sim::as_fibers)},
    {"all_reduce", sim::launcher(all_reduce, sim::as_fibers)},
    {"all_reduce_multicast", sim::launcher(all_reduce_multicast, sim::as_fibers)},
    {"all_to_all", sim::launcher(all_to_all, sim::as_fibers)},
};

} // namespace
