// Every estimator behind one call, those that need a real device included.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "estimator/measure/benchmark.h"

namespace steptime {

struct DeviceChoice {
  std::string device;      // "cuda" or "cpu"; empty where the user did not say
  std::string benchmarks;  // a file of timings, in place of the cache
  MachineOptions machine;
  Cluster cluster{};
};

class Estimators {
 public:
  // Throws InputError for an unknown kind of device.
  explicit Estimators(const DeviceChoice& choice);

  [[nodiscard]] DeviceKind kind() const { return kind_.value_or(DeviceKind::cuda); }
  [[nodiscard]] Machine& machine() { return machine_; }
  [[nodiscard]] Benchmark& benchmark() { return benchmark_; }

  // The devices in `gpus`. Where that is empty: the one that --device or --benchmarks implies; else that of `trace`;
  // else, for the benchmark, this machine's GPU. `trace` is null for a script not yet traced. Throws InputError.
  [[nodiscard]] std::vector<Device> devices(const std::string& gpus, const Trace* trace, std::string_view estimator);

  // Adds the result and gives its pricing, or adds the device's refusal. An empty estimator in the options stands for
  // the best cost model that the device has.
  std::optional<Pricing> add(Report& report, const Trace& trace, const Device& device, const EstimateOptions& options);

 private:
  std::optional<DeviceKind> kind_;
  bool has_file_;
  Cluster cluster_;
  Machine machine_;
  Benchmark benchmark_;
};

// The GPU of the table for which a trace was made. Throws InputError where there is none, or no trace.
[[nodiscard]] std::vector<Device> own_devices(const Trace* trace);

// As EstimateOptions::check(), but the estimator may be empty.
void check_options(EstimateOptions options, const DeviceChoice& choice);

}  // namespace steptime
