#include "costmodel/calibrated/coefficients.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <span>
#include <sstream>
#include <stdexcept>
#include <unordered_set>

namespace steptime::calibrated {

namespace {

// "{a,b}c" stands for "ac" and "bc".
void expand(const std::string& pattern, std::unordered_set<std::string>& names) {  // NOLINT(misc-no-recursion)
  const std::size_t open = pattern.find('{');
  if (open == std::string::npos) return void(names.insert(pattern));
  const std::size_t close = pattern.find('}');
  std::istringstream choices(pattern.substr(open + 1, close - open - 1));
  for (std::string choice; std::getline(choices, choice, ',');)
    expand(pattern.substr(0, open) + choice + pattern.substr(close + 1), names);
}

}  // namespace

void require_declared(const std::string& name) {
  static const auto declared = [] {
    const auto document = nlohmann::json::parse(
#include "coefficient_names.inc"
    );
    std::unordered_set<std::string> names;
    for (const auto& entry : document.at("meanings").items()) expand(entry.key(), names);
    return names;
  }();
  const std::string stem = name.substr(0, name.find_first_of("<^=@"));
  if (!declared.contains(stem) && !declared.contains(stem.substr(0, stem.rfind('.')) + ".*"))
    throw std::logic_error("the coefficient " + name + " is not declared in data/coefficient_names.json");
}

double Coefficients::weight(const std::string& name) const {
  if (const auto found = weights.find(name); found != weights.end()) return found->second;
  require_declared(name);
  return 0;
}

const Coefficients& fitted_coefficients() {
  static const Coefficients coefficients = [] {
    const auto document = nlohmann::json::parse(
#include "coefficients.inc"
    );
    Coefficients read;
    document.at("weights").get_to(read.weights);
    document.at("ranges").get_to(read.ranges);
    document.at("timed").get_to(read.timed);
    document.at("extents").get_to(read.extents);
    for (const auto& entry : read.weights) require_declared(entry.first);
    return read;
  }();
  return coefficients;
}

Seconds KernelTime::total() const {
  const auto overlapping = std::span(terms).first(term_count - 1);
  const Seconds largest = std::ranges::max(overlapping);
  double sum = 0;
  for (const Seconds term : overlapping) sum += term > Seconds{} ? std::pow(term / largest, overlap) : 0;
  return (largest * std::pow(sum, 1 / overlap)) + (*this)[Term::latency];
}

KernelTime evaluate(const KernelModel& model, const Coefficients& coefficients) {
  KernelTime time{.overlap = 1 + ((model.overlap - 1) * std::exp(coefficients.weight(model.family + ".overlap")))};
  for (std::size_t i = 0; i < term_count; ++i) {
    const TermModel& term = model.terms.at(i);
    if (term.base == Seconds{}) continue;
    double exponent = 0;
    for (const Factor& factor : term.factors) exponent += coefficients.weight(factor.name) * factor.amount;
    time.terms.at(i) = term.base * std::exp(exponent);
  }
  time[Term::math] = std::max(time[Term::math], model.least_math);
  if (model.least_total > Seconds{}) time[Term::latency] += std::max(model.least_total - time.total(), Seconds{});
  return time;
}

}  // namespace steptime::calibrated
