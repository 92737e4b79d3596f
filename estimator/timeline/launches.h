#pragma once

#include <ranges>

#include "steptime/trace.h"

namespace steptime {

[[nodiscard]] inline bool concerns_memory(const Event& event) {
  return std::holds_alternative<Allocate>(event) || std::holds_alternative<Free>(event);
}

// A view of the step's launches, without its other events.
[[nodiscard]] inline auto launches_in(const Step& step) {
  return step.events | std::views::filter([](const Event& event) { return std::holds_alternative<Launch>(event); }) |
         std::views::transform([](const Event& event) -> const Launch& { return std::get<Launch>(event); });
}

}  // namespace steptime
