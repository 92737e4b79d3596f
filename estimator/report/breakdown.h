#pragma once

#include <span>

#include "steptime/report.h"
#include "steptime/timeline.h"

namespace steptime {

// Fills in where the result's time and work go: its counts, and its lists of modules, operators and syncs.
void add_breakdown(Result& result, const Trace& trace, std::span<const OperatorCost> costs,
                   std::span<const StepTiming> timings);

}  // namespace steptime
