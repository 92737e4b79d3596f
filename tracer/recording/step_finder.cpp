#include "tracer/recording/step_finder.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "tracer/recording/step_pattern.h"

namespace steptime {
namespace {

constexpr std::size_t rounds_kept = 8;
constexpr std::size_t most_calls_in_update = 2048;  // more are a loop over the optimizer alone

// The last step where the run is steady, or the commonest where it is nearly the only kind (an epoch's last batch is
// often short); else the last few.
void keep_last_steps(FoundSteps& found) {
  const std::size_t count = found.watched.size() - 1;
  const auto keep = [&](std::size_t first, std::size_t steps, std::size_t repeats) {
    const auto edges = std::span(found.watched).subspan(first, steps + 1);
    found.edges.assign(edges.begin(), edges.end());
    found.repeats = repeats;
  };
  if (const std::size_t repeats = trailing_repeats(found.watched); repeats >= steady_repeats)
    return keep(count - 1, 1, repeats);
  std::map<std::uint64_t, std::size_t> seen;
  for (std::size_t step = 0; step < count; ++step) ++seen[done_in(found.watched, step).shapes];
  for (std::size_t step = count; step-- > 0;) {
    const std::size_t repeats = seen[done_in(found.watched, step).shapes];
    if (repeats == count || (repeats > 1 && repeats + 1 == count)) return keep(step, 1, repeats);
  }
  const std::size_t kept = std::min(count, rounds_kept);
  keep(count - kept, kept, 0);
}

// A rarer optimizer or backward pass is periodic work, which the steps share. A sampling loop has no such limit.
constexpr std::size_t longest_training_round = 16;
constexpr std::size_t longest_tail = 64;  // boundaries after the loop of a run that ended
constexpr double regular_share = 0.6;     // of rounds with the usual length; lazy regularisation adds to some

// The ends of each key's turns. A turn is a run of boundaries with one key; an unfinished one is left out.
std::map<std::uint64_t, std::vector<std::size_t>> turns_in(std::span<const StepFinder::Boundary> boundaries) {
  std::map<std::uint64_t, std::vector<std::size_t>> turns;
  std::map<std::uint64_t, std::size_t> last_length;
  for (std::size_t i = 0, length = 1; i < boundaries.size(); ++i, ++length) {
    const std::uint64_t key = boundaries[i].key;
    if (i + 1 < boundaries.size() ? boundaries[i + 1].key == key : length < last_length[key]) continue;
    turns[key].push_back(i);
    last_length[key] = std::exchange(length, 0);
  }
  return turns;
}

// The commonest distance between the ends, if most have it.
std::optional<std::size_t> regular_length(const std::vector<std::size_t>& ends) {
  std::map<std::size_t, double> counts;
  for (std::size_t i = 1; i < ends.size(); ++i) {
    const std::size_t length = ends[i] - ends[i - 1];
    if (++counts[length] >= regular_share * static_cast<double>(ends.size() - 1)) return length;
  }
  return std::nullopt;
}

// Groups boundaries into steps, where several optimizers, passes or models take turns.
struct Rounds {
  std::vector<std::size_t> ends;  // the last boundary of each
  std::size_t usual_length = 1;
};

// The rarest key that keeps coming ends a round. Of equally rare ones, that is the last to appear.
// Where no keys take turns in a regular way, each boundary is a round.
Rounds rounds_in(std::span<const StepFinder::Boundary> boundaries, StepRule rule) {
  Rounds best{.ends = {0}};
  int keys_taking_turns = 0;
  for (const auto& [key, ends] : turns_in(boundaries)) {
    const std::optional<std::size_t> length = regular_length(ends);
    const std::size_t since = boundaries.size() - 1 - ends.back();
    if (!length || since > std::max(2 * *length, std::min(longest_tail, ends.back() - ends.front()))) continue;
    if (rule != StepRule::forward && *length > longest_training_round) continue;
    ++keys_taking_turns;
    if (std::pair(*length, ends.front()) > std::pair(best.usual_length, best.ends.front()))
      best = {.ends = ends, .usual_length = *length};
  }
  if (keys_taking_turns > 1) return best;
  best.usual_length = 1;
  best.ends.resize(boundaries.size());
  std::iota(best.ends.begin(), best.ends.end(), 0);
  return best;
}

}  // namespace

std::size_t trailing_repeats(std::span<const Progress> edges) {
  const std::size_t steps = edges.size() - 1;
  std::size_t repeats = 0;
  while (repeats < steps && done_in(edges, steps - 1 - repeats).shapes == done_in(edges, steps - 1).shapes) ++repeats;
  return repeats;
}

bool StepFinder::add(StepRule rule, std::uint64_t key, Progress now) {
  auto& list = boundaries_.at(static_cast<std::size_t>(rule));
  if (now.launches == (list.empty() ? 0 : list.back().progress.launches)) return false;
  passes_ += rule < StepRule::optimizer ? 1 : 0;
  now.passes = passes_;
  if (rule == StepRule::optimizer && !list.empty() && list.back().progress.passes == passes_) {
    const bool follows_a_pass = passes_ > (list.size() > 1 ? list[list.size() - 2].progress.passes : 0);
    if (follows_a_pass && list.back().calls < most_calls_in_update) {
      list.back().progress = now;
      ++list.back().calls;
      return true;
    }
  }
  list.push_back({.key = key, .progress = now});
  return true;
}

const std::vector<StepFinder::Boundary>& StepFinder::boundaries(StepRule rule) const {
  return boundaries_.at(static_cast<std::size_t>(rule));
}

std::optional<StepRule> StepFinder::strongest_rule() const {
  for (const StepRule rule : {StepRule::marker, StepRule::optimizer, StepRule::backward, StepRule::forward}) {
    if (!boundaries(rule).empty()) return rule;
  }
  return std::nullopt;
}

bool StepFinder::has_several_keys(StepRule rule) const {
  const auto& list = boundaries(rule);
  return std::ranges::any_of(list, [&](const Boundary& boundary) { return boundary.key != list.front().key; });
}

bool StepFinder::is_whole(StepRule rule) const {
  const auto& list = boundaries(rule);
  const auto earlier = std::find_if(list.rbegin() + 1, list.rend(),
                                    [&](const Boundary& boundary) { return boundary.key == list.back().key; });
  return earlier == list.rend() || earlier->calls <= list.back().calls;
}

FoundSteps StepFinder::read(StepRule rule, bool ended) const {
  const auto& list = boundaries(rule);
  Rounds rounds = rounds_in(list, rule);
  // Where each boundary is of another optimizer or line, they were the parts of a single step.
  if (ended && rounds.usual_length == 1 && std::ranges::adjacent_find(list, {}, &Boundary::key) == list.end() &&
      std::ranges::count(list, list.front().key, &Boundary::key) == 1)
    rounds = {.ends = {list.size() - 1}, .usual_length = list.size()};
  FoundSteps found{.rule = rule,
                   .boundaries_per_step = rounds.usual_length,
                   .steps_run = rounds.ends.size(),
                   .calls_per_update = list[rounds.ends.back()].calls,
                   .ended = ended};
  for (const std::size_t end : rounds.ends) found.watched.push_back(list[end].progress);
  found.edges = found.watched;
  if (found.watched.size() == 1) return found;
  keep_last_steps(found);
  found.pattern = pattern_of(found.watched, ended);
  return found;
}

std::vector<Progress> StepFinder::edges_after(const FoundSteps& found) const {
  const auto& list = boundaries(found.rule);
  std::vector<Progress> edges;
  std::size_t since = 0;
  for (const Boundary& boundary : std::span(list).first(list.size() - (is_whole(found.rule) ? 0 : 1))) {
    if (boundary.progress.events > found.watched.back().events && ++since % found.boundaries_per_step == 0)
      edges.push_back(boundary.progress);
  }
  return edges;
}

}  // namespace steptime
