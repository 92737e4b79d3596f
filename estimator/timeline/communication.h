// What a step on several GPUs spends on talking between them.
#pragma once

#include "steptime/report.h"

namespace steptime {

// Adds the figures and the assumptions, and widens the range. The result must have its step, range and breakdown.
void add_communication(Result& result, const Trace& trace, const Device& device, std::span<const OperatorCost> costs,
                       const HostModel& host);

}  // namespace steptime
