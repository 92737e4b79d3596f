// Makes the trace of a recording. These functions change nothing.
#pragma once

#include "tracer/recording/recorder.h"
#include "tracer/recording/step_choice.h"
#include "tracer/recording/trace_cutter.h"

namespace steptime {

struct StepSelection {
  FoundSteps found;
  std::vector<StepSpan> spans;  // the steps that the trace will hold
  std::vector<Progress> typical_edges;
  StepSpan fullest;
  StepNotes notes;
};

// Throws InputError where the run had no step.
[[nodiscard]] StepSelection select_steps(const Recording& run);

[[nodiscard]] Trace make_trace(const Recording& run, const StepSelection& steps);

// Whether it stands for a value or a size that the data would decide.
[[nodiscard]] inline bool is_a_guess(const Assumption& assumption) {
  return assumption.kind == "value" || assumption.kind == "size";
}

}  // namespace steptime
