// Simulated processes talk through files in SIM_FOLDER.
#pragma once

#include <unistd.h>

#include <fstream>
#include <sstream>
#include <string_view>
#include <thread>

#include "settings.h"

namespace sim {

inline std::string in_folder(const std::string &name) {
    return text("SIM_FOLDER", "/tmp") + "/" + name;
}

inline bool exists(const std::string &path) { return access(path.c_str(), F_OK) == 0; }

// A reader sees all of it or nothing.
inline void write_file(const std::string &path, std::string_view first,
                       std::string_view rest = "") {
    std::ofstream(path + ".draft") << first << rest;
    require(std::rename((path + ".draft").c_str(), path.c_str()) == 0, "the folder is writable");
}

inline std::string await_file(const std::string &path, const char *rule) {
    for (int waited_ms = 0; !exists(path); waited_ms++) {
        require(waited_ms < 60000, rule);
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    std::ostringstream contents;
    contents << std::ifstream(path).rdbuf();
    return contents.str();
}

} // namespace sim
