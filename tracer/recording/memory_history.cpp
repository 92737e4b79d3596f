// What a trace keeps of the allocations before its steps.
#include <algorithm>
#include <map>
#include <unordered_set>

#include "tracer/recording/trace_cutter.h"

namespace steptime {
namespace {

// Where the log is cut into spans that may repeat: each step, and each forward pass before training begins.
std::vector<std::size_t> span_ends(StepRule step_rule, const StepSpan& first, std::span<const LogBoundary> boundaries) {
  std::vector<std::size_t> ends;
  bool training = false;
  for (const auto& [rule, position] : boundaries) {
    training = training || rule > StepRule::forward;
    if (position > first.end.events) break;
    if (rule == step_rule || !training) ends.push_back(position);
  }
  ends.push_back(first.begin.events);
  std::ranges::sort(ends);
  return ends;
}

// Frees in a row may come in any order.
std::uint64_t allocation_pattern(const std::deque<Event>& log, std::size_t begin, std::size_t end) {
  constexpr std::uint64_t odd = 0x9E3779B97F4A7C15;
  std::uint64_t hash = 0;
  for (std::size_t i = begin; i < end; ++i) {
    if (const auto* allocation = std::get_if<Allocate>(&log[i]))
      hash = (hash ^ (hash >> 32U) ^ allocation->bytes) * odd;
    if (const auto* release = std::get_if<Free>(&log[i])) hash += release->bytes + 1;
  }
  return hash;
}

class Condenser {
 public:
  Condenser(const std::deque<Event>& log, std::size_t set_up_end) : log_(log), set_up_end_(set_up_end) {}

  void keep(std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      if (const auto* allocation = std::get_if<Allocate>(&log_[i])) {
        add(*allocation);
        if (i < set_up_end_) history_.memory.set_up_blocks = history_.blocks;
      } else if (const auto* release = std::get_if<Free>(&log_[i])) {
        add(*release);
      } else if (std::holds_alternative<Launch>(log_[i])) {
        history_.memory.events.push_back(log_[i]);
      }
    }
  }

  // A block that the span leaves behind takes the place of an older one of its size that the span frees.
  void skip(std::size_t begin, std::size_t end) {
    const NetEffect effect = net_effect(log_, begin, end);
    std::multimap<std::int64_t, Free> older;
    for (const Free& release : effect.older) older.emplace(release.bytes, release);
    std::vector<Allocate> added;
    for (const Allocate& allocation : effect.lasting) {
      const auto [first, last] = older.equal_range(allocation.bytes);
      const auto replaced = std::min_element(first, last, [&](const auto& a, const auto& b) {
        return history_.numbers.at(a.second.block) < history_.numbers.at(b.second.block);
      });
      if (replaced == last) {
        added.push_back(allocation);
        continue;
      }
      history_.numbers[allocation.block] = history_.numbers.extract(replaced->second.block).mapped();
      older.erase(replaced);
    }
    for (const auto& [bytes, release] : older) add(release);
    for (const Allocate& allocation : added) add(allocation);
  }

  CondensedHistory take() { return std::move(history_); }

 private:
  void add(Allocate allocation) {
    allocation.block = history_.numbers[allocation.block] = history_.blocks++;
    history_.memory.events.emplace_back(allocation);
  }

  void add(Free release) {
    if (!release.empties_cache()) release.block = history_.numbers.extract(release.block).mapped();
    history_.memory.events.emplace_back(release);
  }

  const std::deque<Event>& log_;
  std::size_t set_up_end_;
  CondensedHistory history_;
};

}  // namespace

CondensedHistory history_before(const RunLog& log, StepRule rule, const StepSpan& first, std::size_t set_up_end) {
  const std::vector<std::size_t> ends = span_ends(rule, first, log.boundaries);
  const std::size_t steps_begin = first.begin.events;
  std::unordered_set<std::uint64_t> seen;
  for (std::size_t i = 1; i < ends.size(); ++i) {
    if (ends[i - 1] >= steps_begin) seen.insert(allocation_pattern(log.events, ends[i - 1], ends[i]));
  }
  Condenser condenser(log.events, set_up_end);
  for (std::size_t begin = 0; const std::size_t end : ends) {
    if (end > steps_begin) break;
    if (seen.insert(allocation_pattern(log.events, begin, end)).second) {
      condenser.keep(begin, end);
    } else {
      condenser.skip(begin, end);
    }
    begin = end;
  }
  return condenser.take();
}

}  // namespace steptime
