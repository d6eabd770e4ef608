// The simulated NCCL's log, in the real one's words and under its variables.
#pragma once

#include "nccl_transfer.h"

namespace sim {

void info(const char *subsystem, int rank, const std::string &line);
void warn(const std::string &line);

void log_init(const ncclComm &comm);

// As in NCCL, connections are made, and logged, at first use.
void log_operation(ncclComm &comm, const std::string &name, size_t bytes);

// Both traced and logged.
void log(int rank, const std::string &line);

bool is_one_clique();

} // namespace sim
