// Recomputation shows as a forward pass's very call, strides included, in the backward pass. That holds for compiled
// code and for profiles too.
#include <utility>

#include "steptime/pricing.h"
#include "tracer/format/ranks.h"

namespace steptime {
namespace {

// A gradient can be the same batched or scaled product as a forward one, but it is never one of these.
bool only_runs_forward(const Operator& op) {
  if (op.find("use_fast_accum") != nullptr) return op.flag("use_fast_accum");  // too rough for gradients
  return op.is(Trait::linear) || op.is(Trait::convolution) || op.is(Trait::attention) || op.is(Trait::softmax);
}

}  // namespace

std::vector<double> recomputed_calls(const Trace& trace) {
  std::vector<double> recomputed(trace.operators.size());
  const double weights = pooled_weight(trace);
  for (const auto& [step, weight] : pooled_steps(trace)) {
    std::vector<double> forward(trace.operators.size());
    std::vector<double> repeated(trace.operators.size());
    bool makes_activation = false;     // the next launch does
    bool compiled_recomputes = false;  // generated code's blocks have no such roles
    for (const Event& event : step->events) {
      if (const auto* block = std::get_if<Allocate>(&event)) makes_activation = block->role == Role::activation;
      const auto* launch = std::get_if<Launch>(&event);
      if (launch == nullptr) continue;
      const bool is_marked = std::exchange(makes_activation, false) || compiled_recomputes;
      if (launch->phase == Phase::forward) ++forward.at(launch->op);
      if (launch->phase != Phase::backward || repeated.at(launch->op) == forward.at(launch->op)) continue;
      if (!is_marked && !only_runs_forward(trace.operators[launch->op])) continue;
      compiled_recomputes = trace.compiled;
      ++repeated[launch->op];
      recomputed[launch->op] += weight / weights;
    }
  }
  return recomputed;
}

}  // namespace steptime
