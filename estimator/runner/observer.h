// Records the operators that really run, in the tracer's own form, without changing what they do.
#pragma once

#include <cstdint>
#include <vector>

#include "steptime/gpu_identity.h"

namespace steptime::real {

// Opens the tracer's session with no virtual GPU behind it. A GPU's calls are recorded; or, for the CPU, its calls
// and allocations. Once in a process.
void begin_observing(const GpuIdentity& device);

// From here on, calls run at their full speed. The session stays open, for its trace.
void stop_observing();

// How long the host took over each launch so far, in seconds.
[[nodiscard]] std::vector<double> launch_seconds();

// Of the CPU's tensors; they are counted for the rest of the process.
[[nodiscard]] std::int64_t cpu_bytes();
[[nodiscard]] std::int64_t cpu_peak_bytes();
void reset_cpu_peak();

}  // namespace steptime::real
