// Reads the pattern in a run's steps: where they settle, what repeats, and whether they grow.
#pragma once

#include <span>

#include "tracer/recording/step_finder.h"

namespace steptime {

// What lies between two edges.
[[nodiscard]] inline Progress done_in(std::span<const Progress> edges, std::size_t step) {
  const Progress& before = edges[step];
  const Progress& after = edges[step + 1];
  return {.events = after.events - before.events,
          .launches = after.launches - before.launches,
          .shapes = after.shapes - before.shapes,
          .resident_bytes = after.resident_bytes - before.resident_bytes,
          .work = after.work - before.work,
          .effort = after.effort - before.effort,
          .passes = after.passes - before.passes};
}

// The first edge is the end of the run's first step. There must be a second.
[[nodiscard]] StepPattern pattern_of(std::span<const Progress> edges, bool ended);

}  // namespace steptime
