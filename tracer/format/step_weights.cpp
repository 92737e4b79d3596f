#include <algorithm>

#include "steptime/trace.h"

namespace steptime {

std::vector<double> shares_of(std::span<const Step> steps) {
  double total = 0;
  for (const Step& step : steps) total += step.weight;
  std::vector<double> shares(steps.size());
  std::ranges::transform(steps, shares.begin(), [total](const Step& step) { return step.weight / total; });
  return shares;
}

const Step& usual_step(std::span<const Step> steps) { return *std::ranges::max_element(steps, {}, &Step::weight); }

bool are_consecutive(std::span<const Step> steps) {
  return std::ranges::all_of(steps, [](const Step& step) { return step.weight == 1; });
}

}  // namespace steptime
