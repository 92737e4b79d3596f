#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "estimator/measure/benchmark.h"
#include "estimator/measure/operator_key.h"

namespace steptime {
namespace {

// Assumed: even steady timings have this range, since an operator meets other caches, clocks and allocations
// in a real step than it does alone.
constexpr std::array<double, 2> narrowest_range{0.85, 1.15};
constexpr double noisy_spread = 0.25;
constexpr double least_share_to_warn = 0.1;
constexpr std::size_t failures_named = 8;

struct Measured {
  Seconds time{};
  Seconds low{};
  Seconds high{};
  bool noisy = false;
  bool throttled = false;
  std::string failure;

  void add(const Timing& timing, double cold_share) {
    const std::vector<Seconds>& warm = timing.warm;
    const std::vector<Seconds>& cold = timing.cold.empty() ? warm : timing.cold;
    time += median(warm) * (1 - cold_share) + median(cold) * cold_share;
    low += std::min(quantile(warm, 0.25), quantile(cold, 0.25));
    high += std::max(quantile(warm, 0.75),
                     quantile(warm, 0.75) * (1 - 2 * cold_share) + quantile(cold, 0.75) * 2 * cold_share);
    noisy = noisy || quantile(warm, 0.75) - quantile(warm, 0.25) > median(warm) * noisy_spread;
    throttled = throttled || timing.throttled > 0;
  }
};

// In a step, an operator finds what the last ones wrote still in the cache, and its weights gone: half and half is
// assumed. A step that touches less than the cache holds is warm in proportion.
double cold_share_of(const Trace& trace, const std::vector<double>& calls, std::int64_t cache_bytes) {
  double touched = 0;
  for (std::size_t i = 0; i < calls.size(); ++i) touched += footprint_of(trace.operators[i]).count * calls[i];
  return std::min(touched / std::max(static_cast<double>(cache_bytes), 1.0), 1.0) / 2;
}

Measured measured_for(const Operator& op, const TimingFile& file, double cold_share) {
  Measured measured;
  for (const Operator& piece : pieces_of(op)) {
    const auto found = file.timings.find(key_of(piece));
    if (found == file.timings.end()) return {.failure = "it is not among the timings brought here"};
    if (!found->second.failure.empty()) return {.failure = found->second.failure};
    measured.add(found->second, cold_share);
  }
  return measured;
}

// The model's kernels stay, for their engines, launches and bounds, and are stretched to the measured time.
void stretch(OperatorCost& cost, Seconds time, Seconds kernel_gap) {
  double launches = 0;
  for (const KernelCost& kernel : cost.kernels) launches += kernel.launches;
  // The measurement holds the gaps between kernels, which the timeline adds again.
  const double factor = std::max(time - kernel_gap * launches, time / 2) / time_of(cost);
  for (KernelCost& kernel : cost.kernels) kernel.scale(factor);
  cost.modelled = true;
  std::erase_if(cost.assumptions, [](const Assumption& a) {
    return a.kind == "estimator" || a.kind == "calibration" || a.kind == "dtype" || a.kind == "declared";
  });
}

void note(Pricing& pricing, std::string message, bool warning = false) {
  pricing.assumptions.push_back({.kind = "benchmark", .message = std::move(message), .warning = warning});
}

void list_failures(BenchmarkPricing& priced, const Trace& trace, std::string_view model, double share) {
  std::map<std::string, std::string> first_reasons;
  for (std::size_t i = 0; i < trace.operators.size(); ++i) {
    if (!priced.failures[i].empty()) first_reasons.try_emplace(trace.operators[i].name, priced.failures[i]);
  }
  if (first_reasons.empty()) return;
  note(priced.pricing,
       fmt::format("Operators that could not be timed are priced by the {} model ({:.1f}% of the device's time), and "
                   "are listed as unmodelled.",
                   model, 100 * share),
       true);
  std::size_t named = 0;
  for (const auto& [name, reason] : first_reasons)
    note(priced.pricing, fmt::format("{} was not timed: {}", name, reason), named++ < failures_named);
}

}  // namespace

std::string_view best_model_for(const Device& device) {
  return is_cuda(device.identity) ? default_estimator : "roofline";
}

BenchmarkPricing price_by_timings(const Trace& trace, const Device& device, const TimingFile& timings) {
  const std::string_view model = best_model_for(device);
  BenchmarkPricing priced{.pricing = price(trace, device, model)};
  priced.failures.resize(trace.operators.size());
  Pricing& pricing = priced.pricing;
  const std::vector<double> calls = calls_by_operator(trace);
  const double cold_share = cold_share_of(trace, calls, timings.setup.hardware.l2_bytes);
  std::array<Seconds, 2> ends{};
  Seconds total{};
  Seconds fallen_back{};
  Seconds noisy{};
  Seconds throttled{};
  for (std::size_t i = 0; i < calls.size(); ++i) {
    OperatorCost& cost = pricing.costs[i];
    if (time_of(cost) == Seconds{} || trace.operators[i].runs_on_host()) continue;  // it launches nothing
    Measured measured = measured_for(trace.operators[i], timings, cold_share);
    if (measured.failure.empty()) {
      stretch(cost, measured.time, pricing.host.kernel_gap);
    } else {
      priced.failures[i] = measured.failure;
      cost.modelled = false;
      const Seconds time = time_of(cost);
      measured = {.time = time, .low = time * pricing.kernel_range[0], .high = time * pricing.kernel_range[1]};
      fallen_back += time * calls[i];
    }
    total += measured.time * calls[i];
    ends[0] += measured.low * calls[i];
    ends[1] += measured.high * calls[i];
    if (measured.noisy) noisy += measured.time * calls[i];
    if (measured.throttled) throttled += measured.time * calls[i];
  }
  const auto share = [&](Seconds time) { return total > Seconds{} ? time / total : 0; };
  pricing.estimator = "benchmark";
  pricing.kernel_range = {std::min(share(ends[0]), narrowest_range[0]), std::max(share(ends[1]), narrowest_range[1])};
  pricing.assumptions.clear();
  note(pricing, fmt::format("Each operator was timed alone, on random inputs, on {}. Its time counts a cold cache for "
                            "{:.0f}% and a warm one for the rest. The host's time is modelled.",
                            timings.setup.text(), 100 * cold_share));
  if (kind_of(device.identity) == DeviceKind::cuda)
    note(pricing, "The GPU rests between samples; under sustained training it may run at a lower clock.");
  list_failures(priced, trace, model, share(fallen_back));
  if (share(noisy) > least_share_to_warn) {
    note(pricing,
         fmt::format("The timings behind {:.0f}% of the time varied widely; the device may have been busy. --fresh "
                     "times them again.",
                     100 * share(noisy)),
         true);
  }
  if (share(throttled) > least_share_to_warn)
    note(pricing, fmt::format("The GPU throttled during {:.0f}% of the timings.", 100 * share(throttled)), true);
  return priced;
}

void add_benchmark_result(Report& report, const Trace& trace, const Device& device, const BenchmarkPricing& priced,
                          EstimateOptions options) {
  options.advice = false;  // it would have to time the operators that a change brings in
  add_result(report, trace, device, priced.pricing, options);
  // That caveat speaks of operators with no rule; those listed here have their own.
  std::erase_if(report.results.back().assumptions, [](const Assumption& a) { return a.kind == "unmodelled"; });
}

}  // namespace steptime
