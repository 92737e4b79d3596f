// A roofline for one TPU chip under PyTorch/XLA, which compiles a step's operators into one fused graph.
#pragma once

#include <vector>

#include "steptime/cost.h"
#include "steptime/host_model.h"

namespace steptime {

// Throws Unsupported where the world has several chips.
void check_tpu_world(const Device& device, World world);

[[nodiscard]] OperatorCost tpu_cost(const Device& device, const Operator& op, const Trace& trace);
[[nodiscard]] HostModel tpu_host();
[[nodiscard]] std::vector<Assumption> tpu_assumptions(const Trace& trace);

// A copy to the device waits for nothing under XLA. Any other wait runs the graph so far.
[[nodiscard]] bool cuts_graph(const SyncSite& site);

}  // namespace steptime
