// Figures as people read them: about three significant digits, which is more than an estimate has.
#pragma once

#include <cstdint>
#include <string>

#include "steptime/units.h"

namespace steptime {

[[nodiscard]] std::string number_text(double value);
[[nodiscard]] std::string percent_text(double share);
[[nodiscard]] std::string time_text(Seconds time);
[[nodiscard]] std::string range_text(Seconds low, Seconds high);
[[nodiscard]] std::string bytes_text(std::int64_t bytes);
[[nodiscard]] std::string flops_text(Flops flops);

}  // namespace steptime
