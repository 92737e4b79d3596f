// The process between steptime and a child. It outlives a kill of steptime, to end all that the child started.
#pragma once

#include <csignal>

namespace steptime {

// The descriptor on which a child finds the one that it was given.
constexpr int given_descriptor = 3;

struct KeptJob {
  char* const* command;
  char* const* environment;
  int given;             // -1 for none
  int line;              // to steptime, which sends signals' numbers as bytes, and gets a KeeperReport
  sigset_t signal_mask;  // the child's
};

struct KeeperReport {
  int start_error = 0;
  int wait_status = SIGKILL;
};

// From now on a descendant whose parent has gone becomes this process's child.
void adopt_orphans();
// For a process that does that. Each is asked to end, and killed after a short grace.
void end_descendants();

// For a fork of steptime in which all signals are blocked.
[[noreturn]] void keep(const KeptJob& job) noexcept;

}  // namespace steptime
