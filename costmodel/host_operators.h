// A roofline for the operators that the host runs on its own large tensors, as an offloaded optimizer does.
#pragma once

#include <array>

#include "steptime/cost.h"

namespace steptime {

// For an operator that runs_on_host().
[[nodiscard]] OperatorCost host_operator_cost(const Device& device, const Operator& op);

// The factors by which such costs may be off: low and high.
[[nodiscard]] std::array<double, 2> host_operator_range_factors(const Device& device);

// The rates behind them, and where those come from.
[[nodiscard]] std::string describe_host_roofline(const Device& device);

}  // namespace steptime
