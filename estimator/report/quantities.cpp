#include "estimator/report/quantities.h"

#include <fmt/format.h>

namespace steptime {
namespace {

std::string scaled_text(double value, double base, std::initializer_list<std::string_view> units) {
  const auto* unit = units.begin();
  for (; value >= base && unit + 1 != units.end(); ++unit) value /= base;
  return fmt::format("{} {}", number_text(value), *unit);
}

}  // namespace

std::string number_text(double value) {
  if (value != 0 && value < 1) return fmt::format("{:.3g}", value);
  if (value != 0 && value < 99.95) return fmt::format("{:.{}f}", value, value < 9.995 ? 2 : 1);
  std::string digits = fmt::format("{:.0f}", value);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return digits;
}

std::string percent_text(double share) { return fmt::format("{:.{}f}%", 100 * share, share < 0.0995 ? 1 : 0); }

std::string time_text(Seconds time) {
  const double ms = Milliseconds(time).count();
  return ms != 0 && ms < 1 ? fmt::format("{:.3f} ms", ms) : number_text(ms) + " ms";
}

std::string range_text(Seconds low, Seconds high) { return number_text(ms(low)) + " to " + time_text(high); }

std::string bytes_text(std::int64_t bytes) {
  return scaled_text(static_cast<double>(bytes), 1024, {"B", "KiB", "MiB", "GiB", "TiB"});
}

std::string flops_text(Flops flops) {
  return scaled_text(flops.count, 1000, {"FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"});
}

}  // namespace steptime
