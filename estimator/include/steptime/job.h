// How much training is to be done, and what GPUs cost. See docs/planning.md.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace steptime {

// For an hour of each GPU, by its id, in any one currency.
using Prices = std::map<std::string, double>;

// Each entry is "h100=2.99,a100=1.79", the path of a file of such lines, or that of one of SkyPilot's catalogues. A
// typed price beats a list's, and that a catalogue's. Among catalogues the cheapest wins; any other two prices for one
// GPU must agree. `notes` gets what was assumed or replaced. Throws InputError.
[[nodiscard]] Prices read_prices(const std::vector<std::string>& entries, std::vector<std::string>& notes);

struct Job {
  enum class Unit : std::uint8_t { steps, samples, tokens };

  Unit unit = Unit::steps;
  double amount = 0;

  // From what a step holds. Nothing where the figure that it needs is 0.
  [[nodiscard]] std::optional<double> hours(double step_seconds, double samples, double tokens) const;
};

[[nodiscard]] std::string_view name_of(Job::Unit unit);

// "1e9", "300B" or "50k". Throws InputError, naming the option.
[[nodiscard]] double parse_amount(std::string_view text, std::string_view option);

}  // namespace steptime
