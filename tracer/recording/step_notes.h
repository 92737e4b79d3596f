// Tells the user how the step was chosen, and what the run may hold beyond it.
#pragma once

#include "tracer/recording/step_choice.h"

namespace steptime {

struct StepNotes {
  std::vector<Assumption> notes;
  bool may_need_more = false;  // memory
  bool batch_may_grow = false;
};

// For a trace of the steps in `found.edges`.
[[nodiscard]] StepNotes describe_last_steps(const FoundSteps& found);

[[nodiscard]] StepNotes describe_choice(const WatchedRun& run, const StepChoice& choice);

}  // namespace steptime
