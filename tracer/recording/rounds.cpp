#include "tracer/recording/rounds.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace steptime {
namespace {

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

}  // namespace

bool is_whole(std::span<const StepFinder::Boundary> boundaries) {
  const auto earlier = std::find_if(boundaries.rbegin() + 1, boundaries.rend(),
                                    [&](const auto& boundary) { return boundary.key == boundaries.back().key; });
  return earlier == boundaries.rend() || earlier->calls <= boundaries.back().calls;
}

// The rarest key that keeps coming ends a round. Of equally rare ones, that is the last to appear.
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

}  // namespace steptime
