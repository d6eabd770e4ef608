// The variables that steer the stand-ins. tests/README.md lists them.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

namespace sim {

inline std::string text(const char *name, const char *otherwise = "") {
    const char *value = std::getenv(name);
    return value != nullptr ? value : otherwise;
}

inline long number(const char *name, long otherwise) {
    const char *value = std::getenv(name);
    return value != nullptr ? std::strtol(value, nullptr, 0) : otherwise;
}

inline bool fault(const char *name, int rank) {
    return text("SIM_FAULT") == name && number("SIM_FAULT_RANK", rank) == rank;
}

// For faults in what a whole process sees, such as its NICs.
inline int process_rank() { return int(number("OMPI_COMM_WORLD_RANK", 0)); }
inline bool process_fault(const char *name) { return fault(name, process_rank()); }

// A flipped bit goes into this element of what a call receives, outside any tolerance.
constexpr size_t FLIPPED_ELEMENT = 3;
constexpr char FLIPPED_BIT = 4;

inline void trace(const std::string &line) {
    if (std::FILE *file = std::fopen(text("SIM_TRACE").c_str(), "a")) {
        std::fprintf(file, "%s\n", line.c_str());
        std::fclose(file);
    }
}

// A real library might answer such a call with an error, a hang or wrong data.
inline void require(bool condition, const char *rule) {
    if (!condition) {
        std::fprintf(stderr, "sim: broken rule: %s\n", rule);
        std::_Exit(99);
    }
}

} // namespace sim
