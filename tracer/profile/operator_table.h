// Groups GPU work by the operator that launched it, and sums the measurements of each distinct operator.
#pragma once

#include "tracer/profile/guesses.h"

namespace steptime::profile {

[[nodiscard]] std::vector<Launched> gpu_launches(const CallTree& tree, const std::vector<Activity>& activities);
// For a file with no GPU activity.
[[nodiscard]] std::vector<Launched> cpu_launches(const CallTree& tree);

// Fills Profile::operators, and the trace's operators and attention calls.
class OperatorTable {
 public:
  explicit OperatorTable(Profile& profile) : profile_(&profile) {}

  // Counts one call, which is unpriced unless it was completed. Returns the operator's index.
  int add(const CallTree& tree, const Launched& launch, std::optional<Operator> completed);

 private:
  Profile* profile_;
  std::unordered_multimap<std::size_t, int> by_hash_;
};

}  // namespace steptime::profile
