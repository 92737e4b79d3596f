// Under PyTorch/XLA the host only notes each operator. The operators run as one graph when the step ends, or when a
// value is needed. This rewrites a trace into that order, so that the timeline plays it like any other.
#pragma once

#include "steptime/timeline.h"

namespace steptime {

class XlaGraphs {
 public:
  XlaGraphs(const Trace& traced, std::span<const OperatorCost> traced_costs, const HostModel& host);

  // Turns a schedule of the rewritten usual step into one of the traced step.
  [[nodiscard]] Schedule in_traced_order(Schedule schedule) const;

  Trace trace;                      // only what the timeline reads
  std::vector<OperatorCost> costs;  // the traced ones, and then that of noting an operator

 private:
  void rewrite(const Trace& traced, const Step& step, bool waits_for_graphs);

  std::vector<std::vector<std::size_t>> origins_;  // by step and event: the traced event that it stands for
};

}  // namespace steptime
