// Finds the steps in a run. A boundary is the end of a forward pass, a backward pass or an optimizer's step, or a mark.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "steptime/trace.h"
#include "tracer/recording/effort.h"

namespace steptime {

constexpr std::size_t steady_repeats = 3;  // two batches of varying length can match by chance

// How far a run has come. Its value where one step ends and the next begins is called an edge.
struct Progress {
  std::size_t events = 0;
  std::size_t launches = 0;
  std::uint64_t shapes = 0;  // the sum of a hash of each launch: two spans with equal growth did equal work
  std::int64_t resident_bytes = 0;
  double work = 0;  // the bytes of each launch's tensors, which tell a larger step from a smaller one
  Effort effort = 0;
  std::size_t passes = 0;  // forward and backward; the finder counts them
};

// Some of a run's steps, by number.
struct StepRange {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] std::size_t size() const { return end - begin; }
  bool operator==(const StepRange&) const = default;
};

// How a run's steps follow one another.
struct StepPattern {
  enum class Kind : std::uint8_t { steady, periodic, irregular, growing };

  Kind kind = Kind::steady;
  StepRange typical;       // their mean is the run's step
  StepRange same_program;  // the latest that differ in their sizes alone; all of them where there is no such stretch
  std::size_t period = 1;
  bool confirmed = false;  // it has lasted long enough to be believed
};

struct FoundSteps {
  StepRule rule = StepRule::marker;
  // Step i runs from edge i to edge i + 1. With one edge, the run had a single step, which ends there.
  std::vector<Progress> edges;
  std::size_t boundaries_per_step = 1;
  std::size_t steps_run = 0;
  std::size_t repeats = 0;  // how many steps were seen to do the same work; 0 where they differ

  // The edges of every step but the first, which creates optimizer state and fills caches. `edges` is a stretch of it.
  std::vector<Progress> watched{};
  StepPattern pattern{};              // of `watched`
  std::size_t calls_per_update = 1;   // of optimizers, with no pass between them
  std::optional<StepRule> awaited{};  // a stronger boundary that there were signs of, and that never came
  bool ended = false;                 // the run did, so that there are no more steps to see
};

// How many of the last steps between these edges did the same work.
[[nodiscard]] std::size_t trailing_repeats(std::span<const Progress> edges);

class StepFinder {
 public:
  struct Boundary {
    std::uint64_t key = 0;
    Progress progress;
    std::size_t calls = 1;
  };

  // `key` tells boundaries of one kind apart: the optimizer, or the line that ran the pass.
  // Where keys take turns, one step is one round of them. Optimizers' calls with no pass between them count as one.
  // False for a boundary with no work behind it, as of an optimizer that wraps another.
  bool add(StepRule rule, std::uint64_t key, Progress now);

  [[nodiscard]] const std::vector<Boundary>& boundaries(StepRule rule) const;
  [[nodiscard]] std::optional<StepRule> strongest_rule() const;
  [[nodiscard]] bool has_several_keys(StepRule rule) const;
  // Whether the last update has had as many optimizer calls as the one before it.
  [[nodiscard]] bool is_whole(StepRule rule) const;

  // The steps that end at boundaries of this kind, of which there must be one.
  [[nodiscard]] FoundSteps read(StepRule rule, bool ended) const;
  // The ends of the steps that have run since that reading.
  [[nodiscard]] std::vector<Progress> edges_after(const FoundSteps& found) const;

 private:
  std::array<std::vector<Boundary>, 4> boundaries_;  // by StepRule
  std::size_t passes_ = 0;
};

}  // namespace steptime
