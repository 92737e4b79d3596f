// The processes of this machine, as /proc shows them.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace steptime::guard {

// The name of the process that is the ancestor of all that a script starts. See estimator/process/keeper.h.
constexpr const char* keeper_name = "child-keeper";

struct Process {
  pid_t id = 0;
  pid_t parent = 0;
  pid_t group = 0;
  std::string name;
};

[[nodiscard]] std::optional<Process> process_of(pid_t id);
[[nodiscard]] std::vector<Process> all_processes();

}  // namespace steptime::guard
