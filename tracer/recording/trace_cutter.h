// The passes over a run's log that turn it into a trace.
#pragma once

#include "tracer/recording/run_log.h"

namespace steptime {

// Fills in the role and module of each allocation before `end`. The traced steps begin at `begin`.
// On entry, Role::activation marks what was allocated inside a module's call.
void assign_roles(RunLog& log, std::size_t begin, std::size_t end);

struct StepSpan {
  Progress begin;
  Progress end;
  double weight = 1;
};

struct CondensedHistory {
  MemoryHistory memory;  // with its launches still among its events
  std::int64_t blocks = 0;
  std::unordered_map<std::int64_t, std::int64_t> numbers;  // of the live blocks, by their numbers in the log
};

// The allocations and frees before the steps. A warm-up step or a validation pass that repeats another is left out,
// but for what it leaves behind.
[[nodiscard]] CondensedHistory history_before(const RunLog& log, StepRule rule, const StepSpan& first,
                                              std::size_t set_up_end);

// Adds the steps to the facts of their run. The result keeps only the table entries that its steps use, and numbers
// everything by first use, so that equal steps give equal traces however their runs began. What the log allocates and
// frees for good between two spans opens the second.
[[nodiscard]] Trace cut_trace(Trace facts, const RunLog& log, const std::vector<std::string>& module_names,
                              std::span<const StepSpan> spans, CondensedHistory history);

}  // namespace steptime
