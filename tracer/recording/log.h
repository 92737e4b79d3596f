// The passes over a run's log that turn it into a trace.
#pragma once

#include <deque>
#include <span>
#include <unordered_map>

#include "tracer/recording/recorder.h"

namespace steptime {

// Null for any other event, and for the emptying of the cache.
[[nodiscard]] inline const Free* as_block_free(const Event& event) {
  const auto* release = std::get_if<Free>(&event);
  return release != nullptr && !release->empties_cache() ? release : nullptr;
}

struct NetEffect {
  std::vector<Free> older;        // the frees of blocks from before
  std::vector<Allocate> lasting;  // oldest first
};
[[nodiscard]] NetEffect net_effect(const std::deque<Event>& log, std::size_t begin, std::size_t end);

// Fills in the role and module of each allocation before `end`. The traced steps begin at `begin`.
// On entry, Role::activation marks what was allocated inside a module's call.
void assign_roles(std::deque<Event>& log, std::size_t begin, std::size_t end, std::span<const LogBoundary> boundaries,
                  const std::unordered_map<std::int64_t, BlockLabel>& labels);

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
[[nodiscard]] CondensedHistory history_before(const std::deque<Event>& log, StepRule rule, const StepSpan& first,
                                              std::span<const LogBoundary> boundaries, std::size_t set_up_end);

// The result keeps only the table entries that its steps use, and numbers everything by first use, so that
// equal steps give equal traces however their runs began. What the log allocates and frees for good between two spans
// opens the second.
[[nodiscard]] Trace cut_trace(const Trace& header, const std::deque<Event>& log, std::span<const StepSpan> spans,
                              CondensedHistory history);

}  // namespace steptime
