// Fill a buffer with a pattern, or count the elements that differ from it.
//
// crates/loops/src/pattern.rs is the reference and explains the fields. There are no includes, so
// that NVRTC compiles this as it is, and no synchronisation, so that tests/sim runs it on a CPU.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

enum class Formula : u32 { Noise, Addend, Factor, Candidate, Reduced };

struct Pattern {
    u64 rebias;
    u64 invert;
    Formula formula;
    u32 start;
    u32 rank;
    u32 ranks;
    u32 reach;
    u32 base_min;
    u32 base_mask;
    u32 multiplier;
    u32 addend;
    u32 reciprocal;
    u32 shift;
    u32 maximum;
    // "Dress" is what pattern.rs calls a modifier.
    u32 dress_mask;
    u32 mantissa_bits;
    u32 tolerance;
    u32 width;
};

struct Tally {
    u64 wrong;
    u64 lowest_address;
};

constexpr u32 GOLDEN = 0x9e3779b9U;
constexpr u32 GROUP = 32;
constexpr u32 NEGATIVE = 1;
constexpr u32 EXPONENT = 6;
constexpr u32 WIDE = 8;

// LANES elements, moved by one load or store.
template <typename Word, u32 LANES> struct alignas(sizeof(Word) * LANES) Vector {
    Word lane[LANES];
};

__device__ __forceinline__ u32 mix(u32 x) {
    x = (x ^ (x >> 16)) * 0x7feb352dU;
    x = (x ^ (x >> 15)) * 0x846ca68bU;
    return x ^ (x >> 16);
}

__device__ __forceinline__ u32 columns_of(const Pattern &p) {
    const u32 lines = (p.ranks + 31) / 32;
    return 128 * ((lines < 127 ? 127 : lines) | 1);
}

__device__ __forceinline__ u32 group_choices(const Pattern &p, u32 group) {
    const u32 groups = columns_of(p) / GROUP;
    return group < groups ? 0 : group < 2 * groups ? ~0U : mix(group - p.start);
}

// One bit for each element from `index` on, lowest first, that says which row it repeats.
template <u32 LANES> __device__ __forceinline__ u32 choices(const Pattern &p, u32 index) {
    const u32 skipped = index % GROUP;
    u32 bits = group_choices(p, index / GROUP) >> skipped;
    if (skipped + LANES > GROUP) {
        bits |= group_choices(p, index / GROUP + 1) << (GROUP - skipped);
    }
    return bits;
}

__device__ __forceinline__ u32 position_of(const Pattern &p, u32 x) {
    const u32 leader = __umulhi(x * GOLDEN, p.ranks);
    return p.rank - leader + (p.rank < leader ? p.ranks : 0);
}

template <typename Word>
__device__ __forceinline__ Word encode_float(const Pattern &p, u32 magnitude, u32 dress) {
    const u32 negative = dress & NEGATIVE;
    const u32 exponent = (dress & EXPONENT) >> 1;
    if (magnitude == 0) {
        return 0;
    }
    if constexpr (sizeof(Word) == 8) {
        const double value = double(magnitude) * ((dress & WIDE) != 0 ? 2097153.0 : 1.0);
        const u64 bits = u64(__double_as_longlong(value)) + p.rebias;
        return (bits + (u64(exponent) << 52)) | u64(negative) << 63;
    } else {
        const u32 bits =
            (__float_as_uint(float(magnitude)) >> (23 - p.mantissa_bits)) + u32(p.rebias);
        return Word((bits + (exponent << p.mantissa_bits)) | negative << (8 * sizeof(Word) - 1));
    }
}

template <typename Word> __device__ __forceinline__ Word encode_integer(u32 magnitude, u32 dress) {
    const Word value = Word(u64(magnitude) | u64((dress & WIDE) != 0 ? magnitude : 0) << 32);
    return (dress & NEGATIVE) != 0 ? Word(0 - value) : value;
}

#define EACH_LANE _Pragma("unroll") for (u32 i = 0; i < LANES; i++)

// Elements of the first or second row, from `column` on, wrapping to the start of the same row. The
// formula is tested once for each vector, outside the loops over its lanes.
template <typename Word, u32 LANES>
__device__ __forceinline__ Vector<Word, LANES> draw(const Pattern &p, u32 row, u32 column) {
    const u32 columns = columns_of(p);
    Vector<Word, LANES> out;
    u32 x[LANES];
    u32 hash[LANES];
    EACH_LANE {
        x[i] = p.start + row * columns + column + i - (column + i < columns ? 0 : columns);
        hash[i] = mix(x[i]);
    }
    if (p.formula == Formula::Noise) {
        EACH_LANE { out.lane[i] = Word((u64(hash[i] * GOLDEN) << 32 | hash[i]) ^ p.invert); }
        return out;
    }

    u32 magnitude[LANES];
    u32 dress[LANES];
    EACH_LANE {
        magnitude[i] = p.base_min + ((hash[i] >> 3) & p.base_mask);
        dress[i] = (hash[i] | WIDE) & p.dress_mask;
    }
    if (p.formula == Formula::Reduced) {
        EACH_LANE {
            magnitude[i] =
                u32(u64(magnitude[i] * p.multiplier + p.addend) * p.reciprocal >> p.shift);
        }
    } else if (p.formula == Formula::Addend) {
        EACH_LANE {
            const u32 position = position_of(p, x[i]);
            magnitude[i] = position < p.reach ? (magnitude[i] + position) * p.multiplier : 0;
        }
    } else if (p.formula == Formula::Factor) {
        EACH_LANE {
            const u32 position = position_of(p, x[i]);
            magnitude[i] = position == 0 ? magnitude[i] : 1 + u32(position < p.reach);
            dress[i] = position == 0 ? dress[i] : 0;
        }
    } else {
        EACH_LANE {
            const u32 position = position_of(p, x[i]);
            const u32 gap = position < p.reach ? position : p.reach;
            magnitude[i] += p.reach + (p.maximum == (dress[i] & NEGATIVE) ? gap : 0 - gap);
        }
    }
    if (p.mantissa_bits != 0) {
        EACH_LANE { out.lane[i] = encode_float<Word>(p, magnitude[i], dress[i]) ^ Word(p.invert); }
    } else {
        EACH_LANE { out.lane[i] = encode_integer<Word>(magnitude[i], dress[i]) ^ Word(p.invert); }
    }
    return out;
}

// A vector as 32-bit words, so that narrow elements are chosen and compared several at a time.
using Packed = Vector<u32, 4>;

template <typename Word>
__device__ __forceinline__ Packed pack(const Vector<Word, 16 / sizeof(Word)> &vector) {
    constexpr u32 LANES = 16 / sizeof(Word);
    Packed out = {};
    EACH_LANE {
        if constexpr (sizeof(Word) == 8) {
            out.lane[2 * u64(i)] = u32(vector.lane[i]);
            out.lane[2 * i + 1] = u32(vector.lane[i] >> 32);
        } else {
            out.lane[i * 4 / LANES] |= u32(vector.lane[i]) << (i * sizeof(Word) % 4 * 8);
        }
    }
    return out;
}

template <typename Word> __device__ __forceinline__ Word unpack(const Packed &packed, u32 lane) {
    if constexpr (sizeof(Word) == 8) {
        return u64(packed.lane[2 * lane + 1]) << 32 | packed.lane[2 * u64(lane)];
    } else {
        return Word(packed.lane[lane * sizeof(Word) / 4] >> (lane * sizeof(Word) % 4 * 8));
    }
}

// All ones in each element of a 32-bit word whose bit is set. The first product moves each bit to
// the bottom of its element.
template <typename Word> __device__ __forceinline__ u32 mask_of(u32 bits) {
    if constexpr (sizeof(Word) == 1) {
        return ((bits & 15) * 0x00204081U & 0x01010101U) * 0xffU;
    } else if constexpr (sizeof(Word) == 2) {
        return ((bits & 3) * 0x00008001U & 0x00010001U) * 0xffffU;
    } else {
        return 0 - (bits & 1);
    }
}

// Calls `visit` with each of this thread's vectors: its place, what belongs there, and its first
// element's index. Elements before the first 16-byte boundary and after the last go one at a time.
// A thread steps by whole rows, so it draws its columns once and keeps them in registers.
template <typename Word, typename Visit>
__device__ __forceinline__ void each_vector(Word *data, u32 first, u32 count, const Pattern &p,
                                            Visit visit) {
    constexpr u32 LANES = 16 / sizeof(Word);
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 grid = gridDim.x * blockDim.x * LANES;
    const u32 columns = columns_of(p);
    const u32 stride = grid < columns ? columns : grid - grid % columns;
    const u32 unaligned = u32((0 - reinterpret_cast<u64>(data)) % 16 / sizeof(Word));
    const u32 head = unaligned < count ? unaligned : count;
    const u32 body = (count - head) / LANES * LANES;
    for (u32 start = thread * LANES; start < stride && start < body; start += grid) {
        Packed upper = {};
        Packed lower = {};
#pragma unroll 1
        for (u32 row = 0; row < 2; row++) {
            upper = lower;
            lower = pack<Word>(draw<Word, LANES>(p, row, (first + head + start) % columns));
        }
        for (u32 index = head + start; index < head + body; index += stride) {
            const u32 bits = choices<LANES>(p, first + index);
            Packed vector;
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                const u32 mask = mask_of<Word>(bits >> (i * LANES / 4));
                vector.lane[i] = (upper.lane[i] & ~mask) | (lower.lane[i] & mask);
            }
            visit(reinterpret_cast<Packed *>(data + index), vector, index);
        }
    }
    if (thread < count - body) {
        const u32 index = thread < head ? thread : body + thread;
        const u32 row = choices<1>(p, first + index) & 1;
        visit(data + index, draw<Word, 1>(p, row, (first + index) % columns).lane[0], index);
    }
}

struct Fill {
    template <typename T>
    __device__ __forceinline__ void operator()(T *place, T value, u32 /*index*/) const {
        *place = value;
    }
};

template <typename Word> struct Compare {
    u32 tolerance;
    u32 &wrong;
    u32 &lowest;

    __device__ __forceinline__ void operator()(const Word *place, Word expected, u32 index) const {
        const Word found = *place;
        if (Word(found > expected ? found - expected : expected - found) > tolerance) {
            wrong++;
            lowest = index < lowest ? index : lowest;
        }
    }

    __device__ __forceinline__ void operator()(const Packed *place, Packed expected,
                                               u32 index) const {
        constexpr u32 LANES = 16 / sizeof(Word);
        const Packed found = *place;
        u32 differences = 0;
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            differences |= found.lane[i] ^ expected.lane[i];
        }
        if (differences == 0) {
            return;
        }
        EACH_LANE {
            const Word element = unpack<Word>(found, i);
            (*this)(&element, unpack<Word>(expected, i), index + i);
        }
    }
};

template <typename Word>
__device__ __forceinline__ void verify(Word *data, u32 first, u32 count, const Pattern &pattern,
                                       Tally *tally) {
    u32 wrong = 0;
    u32 lowest = count;
    each_vector(data, first, count, pattern, Compare<Word>{pattern.tolerance, wrong, lowest});
    if (wrong != 0) {
        atomicAdd(&tally->wrong, u64(wrong));
        atomicMin(&tally->lowest_address, reinterpret_cast<u64>(data + lowest));
    }
}

// A block has at least 32 threads. `first` is the index of `data` in the pattern, and with `count`
// it is at most 2^30.
#define KERNELS(BITS)                                                                              \
    extern "C" __global__ void fill_##BITS(u##BITS *data, u32 first, u32 count, Pattern pattern) { \
        each_vector(data, first, count, pattern, Fill{});                                          \
    }                                                                                              \
    extern "C" __global__ void verify_##BITS(u##BITS *data, u32 first, u32 count, Pattern pattern, \
                                             Tally *tally) {                                       \
        verify(data, first, count, pattern, tally);                                                \
    }

KERNELS(8)
KERNELS(16)
KERNELS(32)
KERNELS(64)
