// Signals stay within the tree: `pkill -f train.py` must reach neither a real run nor steptime.
#include <unistd.h>

#include <csignal>

#include "guard/preload/interposing.h"
#include "guard/processes.h"

namespace steptime::guard {
namespace {

// The outermost keeper above a process, or 0.
pid_t keeper_of(pid_t id) {
  pid_t keeper = 0;
  for (auto process = process_of(id); process; process = process_of(process->parent)) {
    if (process->name == keeper_name && process->id != id) keeper = process->id;
  }
  return keeper;
}

// The processes of the tree among those that kill() would reach. This one comes last.
std::vector<pid_t> members_among(pid_t target, pid_t keeper) {
  if (target > 0) return keeper_of(target) == keeper ? std::vector{target} : std::vector<pid_t>();
  const bool is_everyone = target == -1;
  const pid_t group = target == 0 ? ::getpgrp() : -target;
  std::vector<pid_t> members;
  for (const Process& process : all_processes()) {
    if ((is_everyone || process.group == group) && process.id != ::getpid() && keeper_of(process.id) == keeper)
      members.push_back(process.id);
  }
  if (group == ::getpgrp() && !is_everyone) members.push_back(::getpid());
  return members;
}

}  // namespace

INTERPOSE(int, kill, (pid_t target, int signal)) {
  std::optional<std::vector<pid_t>> members;  // the Python API has no keeper, and so no tree to tell
  const auto find_members = [&](const Guard&) {
    if (const pid_t keeper = keeper_of(::getpid()); keeper != 0) members = members_among(target, keeper);
    return 0;
  };
  if (signal != 0 && target != ::getpid() && either([] { return 0; }, find_members) != 0) return -1;
  if (!members) return REAL(kill)(target, signal);
  const int result = REAL(kill)(target, 0);  // the others seem to have been signalled
  for (const pid_t member : *members) REAL(kill)(member, signal);
  return result;
}
INTERPOSE(int, killpg, (pid_t group, int signal)) { return guarded_kill(-group, signal); }

}  // namespace steptime::guard
