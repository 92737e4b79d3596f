#pragma once

#include "steptime/report.h"

namespace steptime {

// Sets the likely range, and says what the host's own operators add to the step. The mean times must be there.
void add_range_and_host_work(Result& result, const Trace& trace, const Device& device, const Pricing& pricing,
                             const HostModel& host);

}  // namespace steptime
