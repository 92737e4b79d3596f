// A step's device time by operator, in one form for measurements and estimates.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "steptime/pricing.h"

namespace steptime {

struct OperatorTime {
  std::string name;
  std::string group;  // its class, such as "matmul"; or why it cannot be priced
  Seconds time{};     // in a step
  double calls = 0;
};

// The class of its main kernel.
[[nodiscard]] std::string class_of(const Operator& op);

// Rows with the same name and group become one; the longest comes first.
[[nodiscard]] std::vector<OperatorTime> merged(std::span<const OperatorTime> rows);

}  // namespace steptime
