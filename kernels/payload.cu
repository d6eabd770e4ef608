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

// Choices are made once a vector, outside the loops over its lanes.
template <typename Word, u32 LANES>
__device__ __forceinline__ Vector<Word, LANES> generate(const Pattern &p, u32 index) {
    const u32 x = p.start + index;
    Vector<Word, LANES> out;
    u32 hash[LANES];
    EACH_LANE { hash[i] = mix(x + i); }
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
            const u32 position = position_of(p, x + i);
            magnitude[i] = position < p.reach ? (magnitude[i] + position) * p.multiplier : 0;
        }
    } else if (p.formula == Formula::Factor) {
        EACH_LANE {
            const u32 position = position_of(p, x + i);
            magnitude[i] = position == 0 ? magnitude[i] : 1 + u32(position < p.reach);
            dress[i] = position == 0 ? dress[i] : 0;
        }
    } else {
        EACH_LANE {
            const u32 position = position_of(p, x + i);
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

// Calls `visit` with a pointer to each of this thread's vectors and with its first element's
// index. Elements before the first 16-byte boundary and after the last go one at a time.
template <typename Word, typename Visit>
__device__ __forceinline__ void each_vector(Word *data, u32 count, Visit visit) {
    constexpr u32 LANES = 16 / sizeof(Word);
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 threads = gridDim.x * blockDim.x;
    const u32 unaligned = u32((0 - reinterpret_cast<u64>(data)) % 16 / sizeof(Word));
    const u32 head = unaligned < count ? unaligned : count;
    const u32 body = (count - head) / LANES * LANES;
    for (u32 index = head + thread * LANES; index < head + body; index += threads * LANES) {
        visit(reinterpret_cast<Vector<Word, LANES> *>(data + index), index);
    }
    if (thread < count - body) {
        const u32 index = thread < head ? thread : body + thread;
        visit(reinterpret_cast<Vector<Word, 1> *>(data + index), index);
    }
}

struct Fill {
    const Pattern &pattern;

    template <typename Word, u32 LANES>
    __device__ __forceinline__ void operator()(Vector<Word, LANES> *place, u32 index) const {
        *place = generate<Word, LANES>(pattern, index);
    }
};

struct Compare {
    const Pattern &pattern;
    u32 &wrong;
    u32 &first;

    template <typename Word, u32 LANES>
    __device__ __forceinline__ void operator()(Vector<Word, LANES> *place, u32 index) const {
        const Vector<Word, LANES> found = *place;
        const Vector<Word, LANES> expected = generate<Word, LANES>(pattern, index);
        Word differences = 0;
        EACH_LANE { differences |= found.lane[i] ^ expected.lane[i]; }
        if (differences == 0) {
            return;
        }
        EACH_LANE {
            const Word a = found.lane[i];
            const Word b = expected.lane[i];
            if (Word(a > b ? a - b : b - a) > pattern.tolerance) {
                wrong++;
                first = index + i < first ? index + i : first;
            }
        }
    }
};

template <typename Word>
__device__ __forceinline__ void verify(Word *data, u32 count, const Pattern &pattern,
                                       Tally *tally) {
    u32 wrong = 0;
    u32 first = count;
    each_vector(data, count, Compare{pattern, wrong, first});
    if (wrong != 0) {
        atomicAdd(&tally->wrong, u64(wrong));
        atomicMin(&tally->lowest_address, reinterpret_cast<u64>(data + first));
    }
}

// A block has at least 32 threads, and `count` is at most 2^30.
#define KERNELS(BITS)                                                                              \
    extern "C" __global__ void fill_##BITS(u##BITS *data, u32 count, Pattern pattern) {            \
        each_vector(data, count, Fill{pattern});                                                   \
    }                                                                                              \
    extern "C" __global__ void verify_##BITS(u##BITS *data, u32 count, Pattern pattern,            \
                                             Tally *tally) {                                       \
        verify(data, count, pattern, tally);                                                       \
    }

KERNELS(8)
KERNELS(16)
KERNELS(32)
KERNELS(64)
