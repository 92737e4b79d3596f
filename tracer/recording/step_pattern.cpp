#include "tracer/recording/step_pattern.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace steptime {
namespace {

using Sequence = std::vector<std::uint64_t>;  // equal numbers stand for equal steps

constexpr std::size_t fewest_repeats = 3;
constexpr std::size_t enough_irregular_steps = 256;  // their mean is then within a few percent

// The end of a sequence, in which each element equals the one a period before.
struct Repetition {
  std::size_t period = 1;
  std::size_t length = 0;
};

// The commonest element, if three in four are it.
std::optional<std::uint64_t> prevailing(const Sequence& steps) {
  std::map<std::uint64_t, std::size_t> counts;
  for (const std::uint64_t step : steps) {
    if (4 * ++counts[step] >= 3 * steps.size()) return step;
  }
  return std::nullopt;
}

// For each shift, how many of the last elements equal those that far before them: the Z algorithm, backwards.
std::vector<std::size_t> matches_by_shift(const Sequence& steps) {
  const Sequence reversed(steps.rbegin(), steps.rend());
  std::vector<std::size_t> matches(steps.size());
  for (std::size_t shift = 1, left = 0, right = 0; shift < steps.size(); ++shift) {
    std::size_t& match = matches[shift];
    if (shift < right) match = std::min(right - shift, matches[shift - left]);
    while (shift + match < steps.size() && reversed[match] == reversed[shift + match]) ++match;
    if (shift + match > right) std::tie(left, right) = std::pair(shift, shift + match);
  }
  return matches;
}

// The longest repetition at the end of the steps. It needs two whole periods, unless rare work among plain steps has
// come for the second time.
Repetition repetition_in(const Sequence& steps) {
  const std::vector<std::size_t> matches = matches_by_shift(steps);
  const std::optional<std::uint64_t> plain = prevailing(steps);
  std::set<std::uint64_t> rare;
  bool rare_work_came_again = false;
  std::size_t last_rare = steps.size();  // counted from the end
  Repetition best;
  for (std::size_t period = 1; period < steps.size(); ++period) {
    if (const std::uint64_t step = steps[steps.size() - period]; plain && step != *plain) {
      last_rare = std::min(last_rare, period);
      rare_work_came_again = !rare.insert(step).second || rare_work_came_again;
    }
    const std::size_t length = period + matches[period];
    const bool holds =
        length >= std::max(2 * period, fewest_repeats) || (!rare_work_came_again && matches[period] >= last_rare);
    if (holds && length > best.length) best = {.period = period, .length = length};
  }
  return best;
}

// Work that kept coming back before the repetition may only be pausing.
bool outlasts_earlier_work(const Sequence& steps, const Repetition& repetition) {
  constexpr std::size_t pauses = 4;
  const std::set<std::uint64_t> repeated(steps.end() - static_cast<std::ptrdiff_t>(repetition.period), steps.end());
  std::map<std::uint64_t, std::size_t> last_seen;
  for (std::size_t i = 0; i < steps.size() - repetition.length; ++i) {
    const auto [seen, is_new] = last_seen.try_emplace(steps[i], i);
    const std::size_t pause = i - std::exchange(seen->second, i);
    if (!repeated.contains(steps[i]) && pause > 1 && pauses * pause > repetition.length) return false;
  }
  return true;
}

// The repetition, if it fills half of the run or is made of a new kind of step that has come to stay.
std::optional<Repetition> settled_repetition(const Sequence& steps, bool ended) {
  const Repetition found = repetition_in(steps);
  if (found.length == 0 || !outlasts_earlier_work(steps, found)) return std::nullopt;
  const auto begin = steps.end() - static_cast<std::ptrdiff_t>(found.length);
  const bool is_new =
      std::find_first_of(steps.begin(), begin, begin, begin + static_cast<std::ptrdiff_t>(found.period)) == begin;
  const bool only_ends_the_run = ended && 4 * found.length < steps.size();
  return 2 * found.length >= steps.size() || (is_new && !only_ends_the_run) ? std::optional(found) : std::nullopt;
}

// The repetition's latest whole periods, among `count` steps.
StepRange range_of(const Repetition& repetition, std::size_t count) {
  return {.begin = count - (std::min(repetition.length, count) / repetition.period * repetition.period), .end = count};
}

// The longest run of the prevailing step, if no other step has come back.
std::optional<StepRange> longest_plain_stretch(const Sequence& steps) {
  const std::optional<std::uint64_t> plain = prevailing(steps);
  if (!plain) return std::nullopt;
  std::set<std::uint64_t> others;
  StepRange longest;
  for (std::size_t begin = 0, end = 1; end <= steps.size(); ++end) {
    if (end < steps.size() && steps[end] == steps[begin]) continue;
    if (steps[begin] != *plain && !others.insert(steps[begin]).second) return std::nullopt;
    if (steps[begin] == *plain && end - begin > longest.size()) longest = {.begin = begin, .end = end};
    begin = end;
  }
  return longest;
}

// Whether a step's work has reached a new high twice or more, seldom falls below the last high, and has not gone
// unusually long without a new one.
bool keeps_growing(std::span<const Progress> edges) {
  constexpr double rounding = 1e-6;
  constexpr double fall = 0.99;
  const std::size_t count = edges.size() - 1;
  double record = done_in(edges, 0).work;
  std::size_t records = 0;
  std::size_t last_record = 0;
  std::size_t longest_rest = 0;
  std::size_t falls = 0;
  for (std::size_t step = 1; step < count; ++step) {
    const double work = done_in(edges, step).work;
    falls += work < fall * record ? 1 : 0;
    if (work <= record * (1 + rounding)) continue;
    record = work;
    ++records;
    longest_rest = std::max(longest_rest, step - std::exchange(last_record, step));
  }
  return records >= 2 && 10 * falls <= count && count - last_record < 3 * longest_rest;
}

// The first step's hash is spoilt by one-time work. But if it had as many passes as an unusual later step, as where a
// rollout comes before the updates, it shows where the period begins.
Sequence with_first_step(std::span<const Progress> edges, Sequence steps) {
  const std::optional<std::uint64_t> plain = prevailing(steps);
  const auto usual = plain ? std::ranges::find(steps, *plain) : steps.end();
  if (usual == steps.end() || done_in(edges, usual - steps.begin()).passes >= edges[0].passes) return steps;
  for (std::size_t step = 0; step < steps.size(); ++step) {
    if (done_in(edges, step).passes != edges[0].passes) continue;
    const std::uint64_t twin = steps[step];
    steps.insert(steps.begin(), twin);
    break;
  }
  return steps;
}

std::optional<StepPattern> repeating_pattern(std::span<const Progress> edges, const Sequence& shapes, bool ended) {
  const Sequence extended = with_first_step(edges, shapes);
  std::optional<Repetition> found = settled_repetition(extended, ended);
  if (!found && extended.size() > shapes.size()) found = settled_repetition(shapes, ended);
  if (!found) return std::nullopt;
  return StepPattern{.kind = found->period == 1 ? StepPattern::Kind::steady : StepPattern::Kind::periodic,
                     .typical = range_of(*found, shapes.size()),
                     .period = found->period,
                     .confirmed = 3 * found->length >= 2 * shapes.size() && found->length >= 2 * found->period};
}

}  // namespace

StepPattern pattern_of(std::span<const Progress> edges, bool ended) {
  const std::size_t count = edges.size() - 1;
  Sequence shapes;
  Sequence launches;
  for (std::size_t step = 0; step < count; ++step) {
    shapes.push_back(done_in(edges, step).shapes);
    launches.push_back(done_in(edges, step).launches);
  }
  const StepRange all{.end = count};
  const std::optional<Repetition> program = settled_repetition(launches, ended);
  const StepRange same_program = program ? range_of(*program, count) : all;

  std::optional<StepPattern> pattern;
  if (keeps_growing(edges)) pattern = {.kind = StepPattern::Kind::growing, .typical = all};
  if (!pattern) pattern = repeating_pattern(edges, shapes, ended);
  if (!pattern && ended && count > 1)  // the last batch is often short
    pattern = repeating_pattern(edges, Sequence(shapes.begin(), shapes.end() - 1), ended);
  if (const auto run = pattern ? std::nullopt : longest_plain_stretch(shapes)) pattern = {.typical = *run};
  if (!pattern) {
    pattern = {.kind = StepPattern::Kind::irregular,
               .typical = same_program,
               .confirmed = same_program.size() >= enough_irregular_steps};
  }
  pattern->same_program = same_program;
  return *pattern;
}

}  // namespace steptime
