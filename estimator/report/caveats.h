#pragma once

#include "steptime/report.h"

namespace steptime {

// Adds what the estimate itself assumes, beside what the trace and the operators did.
void add_caveats(Result& result, const Trace& trace, const Device& device, const EstimateOptions& options);

}  // namespace steptime
