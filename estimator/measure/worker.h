// Times operators on a real device, in a child process that is started again whenever one of them ruins it.
#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "estimator/measure/machine.h"
#include "estimator/measure/sampling.h"

namespace steptime {

struct WorkerJob {
  std::string_view doing;  // for the progress bar
  std::span<const Operator> operators;
  Seconds sustain{};                                              // as in SamplingPlan
  std::function<void(const Operator&, const Timing&)> on_timing;  // once for each operator, in order
};

// The caller holds the device's turn. Throws InputError where the worker cannot start, and Interrupted.
void time_operators(const MachineOptions& options, const Setup& setup, const WorkerJob& job);

}  // namespace steptime
