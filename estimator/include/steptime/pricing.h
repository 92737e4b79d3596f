// What an estimator says of a trace on one device, before the timeline makes a step of it.
// Advice prices only the operators that it rewrites, so price() must work on a trace with no steps.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "steptime/cost.h"
#include "steptime/timeline.h"

namespace steptime {

constexpr std::string_view default_estimator = "calibrated";

struct Pricing {
  std::string estimator;
  std::vector<OperatorCost> costs;  // indexed like Trace::operators
  HostModel host;
  // The factors by which the kernels' times, and the host's, may be off: low and high, four times in five.
  std::array<double, 2> kernel_range{1, 1};
  std::array<double, 2> host_range{1, 1};
  std::vector<Assumption> assumptions;  // about the estimator; each cost carries its own
  double load = 0;                      // the sustained_load() that the calibrated model took
};

// By a cost model. Throws Unsupported where the GPU cannot run the step, and InputError for an unknown model.
[[nodiscard]] Pricing price(const Trace& trace, const Device& device, std::string_view estimator = default_estimator);
// For operators that are to join a step which has been priced.
[[nodiscard]] Pricing price_like(const Trace& trace, const Device& device, const Pricing& step);

// How often each of Trace::operators runs in a step of one GPU, on average.
[[nodiscard]] std::vector<double> calls_by_operator(const Trace& trace);

// How often each of Trace::operators runs again in a step's backward pass, as under activation checkpointing.
[[nodiscard]] std::vector<double> recomputed_calls(const Trace& trace);

// On one replica. 0 where unknown.
[[nodiscard]] double mean_samples(const Trace& trace);

// The mean time of the trace's steps.
[[nodiscard]] Seconds step_time(const Trace& trace, const Pricing& pricing);
// The same, where each kernel of one engine takes factor(kernel) times as long.
[[nodiscard]] Seconds step_time_with(const Trace& trace, Pricing pricing, Engine engine,
                                     const std::function<double(const KernelCost&)>& factor);

}  // namespace steptime
