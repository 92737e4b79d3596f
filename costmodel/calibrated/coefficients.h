// The fitted coefficients, and a kernel's time under them.
#pragma once

#include <array>
#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "costmodel/calibrated/kernel_model.h"

namespace steptime::calibrated {

struct Coefficients {
  std::unordered_map<std::string, double> weights;
  std::map<std::string, std::array<double, 2>, std::less<>> ranges;  // low and high factors, by kind of evidence
  std::map<std::string, std::set<std::string>, std::less<>> timed;   // by GPU id: the kernel families timed on it
  // By kind of kernel and name of extent: the least and the most that were timed.
  std::map<std::string, std::map<std::string, std::array<double, 2>, std::less<>>, std::less<>> extents;

  // 0 for one that was never fitted.
  [[nodiscard]] double weight(const std::string& name) const;
};

// Throws std::logic_error for a name that data/coefficient_names.json lacks.
void require_declared(const std::string& name);

// Those of data/coefficients.json.
[[nodiscard]] const Coefficients& fitted_coefficients();

struct KernelTime {
  std::array<Seconds, term_count> terms{};
  double overlap = 1;

  [[nodiscard]] Seconds& operator[](Term term) { return terms.at(static_cast<std::size_t>(term)); }
  [[nodiscard]] Seconds operator[](Term term) const { return terms.at(static_cast<std::size_t>(term)); }
  [[nodiscard]] Seconds total() const;
};

// tools/accuracy/kernels.py has the same formula, with its derivatives.
[[nodiscard]] KernelTime evaluate(const KernelModel& model, const Coefficients& coefficients);

}  // namespace steptime::calibrated
