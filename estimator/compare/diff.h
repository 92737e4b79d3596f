// What changed between two saved reports or plans. See docs/planning.md.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace steptime {

// The growth allowed, as a fraction. With either, a result that is gone or no longer fits fails too.
struct DiffLimits {
  std::optional<double> slowdown;
  std::optional<double> memory_growth;  // of the peak allocated
};

// "5%" or "5" is 0.05. Throws InputError, naming the option.
[[nodiscard]] double parse_percentage(std::string_view text, std::string_view option);

struct Diff {
  std::string text;
  std::string json;
  std::vector<std::string> failures;  // the limits that were passed
};

// Throws InputError, also where the two have no result in common.
[[nodiscard]] Diff diff_reports(const std::filesystem::path& before, const std::filesystem::path& after,
                                const DiffLimits& limits = {});

}  // namespace steptime
