// The NICs of the machine that busbw is shown, so that NCCL finds the same ones.
#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "settings.h"

namespace sim {

inline std::filesystem::path in_machine(const std::string &path) {
    return text("BUSBW_SYSROOT") + path;
}

inline std::vector<std::string> nic_names() {
    std::vector<std::string> names;
    std::error_code none;
    for (const auto &entry :
         std::filesystem::directory_iterator(in_machine("/sys/class/infiniband"), none)) {
        names.push_back(entry.path().filename());
    }
    std::ranges::sort(names);
    return names;
}

// Such as `link_layer` or `state`.
inline std::string port_attribute(const std::string &nic, const std::string &name) {
    std::string line;
    std::getline(std::ifstream(in_machine("/sys/class/infiniband/" + nic + "/ports/1/" + name)),
                 line);
    return line;
}

// Those that can be opened: EFA's, or the others.
inline std::vector<std::string> usable_nics(bool efa) {
    std::vector<std::string> names = nic_names();
    std::erase_if(names, [=](const std::string &name) {
        return (port_attribute(name, "link_layer") == "Unknown") != efa ||
               !std::filesystem::exists(in_machine("/dev/infiniband")) || process_fault("fallback");
    });
    return names;
}

} // namespace sim
