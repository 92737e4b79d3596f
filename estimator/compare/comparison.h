// A measured step held against every estimator. data/comparison.schema.json describes the JSON.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "estimator/compare/measurement.h"
#include "estimator/report/pictures.h"
#include "steptime/report.h"

namespace steptime {

struct ClassMiss {
  std::string name;
  Seconds measured{};
  Seconds estimated{};
};

// An operator that one of the trace and the real step calls more often, or with other shapes.
struct TraceDifference {
  std::string name;
  double traced_calls = 0;
  double real_calls = 0;
  std::string traced_example;  // a call that the other lacks; empty where there is none
  std::string real_example;
};

struct Comparison {
  Measurement measured;
  Report report;                                            // one result for each estimator
  std::vector<PricedStep> steps;                            // for each result
  std::vector<std::vector<ClassMiss>> classes;              // for each result, largest miss first
  std::optional<std::vector<TraceDifference>> differences;  // nothing where the trace is the real step's own
};

// Call it after adding the estimator's result. Operators that `left_out` marks have no place in the classes.
void add_classes(Comparison& comparison, const Trace& trace, const Pricing& pricing, const std::vector<bool>& left_out);

// By name, dtypes and sizes; the largest difference in calls comes first.
[[nodiscard]] std::vector<TraceDifference> trace_differences(const Trace& traced, const Trace& real);

// (estimated - measured) / measured, and measured / estimated. Nothing where the divisor is 0.
[[nodiscard]] std::optional<double> error_of(Seconds estimated, Seconds measured);
[[nodiscard]] std::optional<double> ratio_of(Seconds estimated, Seconds measured);

struct EstimatorSummary {
  std::string estimator;
  int inputs = 0;
  double median_step_error = 0;  // of the errors' sizes
  std::optional<double> median_busy_error;
};

[[nodiscard]] std::vector<EstimatorSummary> summarise(std::span<const Comparison> comparisons);

// With no results, these give the measurement alone.
[[nodiscard]] std::string comparison_to_json(const Comparison& comparison);
[[nodiscard]] std::string comparison_to_text(const Comparison& comparison);

// A heading for the estimates of a profiler file.
[[nodiscard]] std::string measured_line(const Measurement& measured);

[[nodiscard]] std::string summary_to_json(std::span<const Comparison> comparisons);
[[nodiscard]] std::string summary_to_text(std::span<const Comparison> comparisons);

}  // namespace steptime
