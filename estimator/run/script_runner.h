// Runs a Python script in a child process: on the virtual GPU, or for real.
#pragma once

#include "estimator/compare/measurement.h"
#include "estimator/run/script.h"

namespace steptime {

// In all of these, the script's standard output goes to standard error. They throw ScriptFailed, Interrupted or
// InputError.
[[nodiscard]] Trace trace_script(const Script& script, const GpuIdentity& gpu);

// The script really computes, and the trace holds the CPU's own operators.
[[nodiscard]] Trace trace_on_cpu(const Script& script, const GpuIdentity& cpu);

struct MeasureOptions {
  int steps = 0;        // 0 for the usual number, or fewer where they are slow
  std::string profile;  // where to save a profiler file of one more step
};

[[nodiscard]] Measurement measure_script(const Script& script, const GpuIdentity& hardware,
                                         const MeasureOptions& options);

// For the ranks after the first: runs the script until rank 0's measure_script() is done.
void follow_script(const Script& script, const GpuIdentity& hardware);

// For a trace without its script: its launches are run in order, on random inputs.
[[nodiscard]] Measurement measure_replay(const Trace& trace, const GpuIdentity& hardware, double timeout_seconds,
                                         const MeasureOptions& options);

}  // namespace steptime
