// Groups boundaries into steps, where several optimizers, passes or models take turns.
#pragma once

#include <span>

#include "steptime/step_finder.h"

namespace steptime {

struct Rounds {
  std::vector<std::size_t> ends;  // the last boundary of each
  std::size_t usual_length = 1;
};

// Whether the last update has had as many optimizer calls as the one before it.
[[nodiscard]] bool is_whole(std::span<const StepFinder::Boundary> boundaries);

// Where no keys take turns in a regular way, each boundary is a round.
[[nodiscard]] Rounds rounds_in(std::span<const StepFinder::Boundary> boundaries, StepRule rule);

}  // namespace steptime
