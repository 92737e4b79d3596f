// The estimator that runs each distinct operator alone on a real device.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "estimator/measure/machine.h"
#include "estimator/measure/timing_file.h"
#include "steptime/report.h"

namespace steptime {

struct BenchmarkPricing {
  Pricing pricing;
  std::vector<std::string> failures;  // indexed like Trace::operators; empty for one that needs no fall-back
};

// The best cost model that applies to a device.
[[nodiscard]] std::string_view best_model_for(const Device& device);

// Measured times in place of the model's, wherever `timings` has them all for an operator.
[[nodiscard]] BenchmarkPricing price_by_timings(const Trace& trace, const Device& device, const TimingFile& timings);

void add_benchmark_result(Report& report, const Trace& trace, const Device& device, const BenchmarkPricing& priced,
                          EstimateOptions options = {});

class Benchmark {
 public:
  // `file`, if given, holds the timings in place of the cache.
  Benchmark(Machine& machine, std::filesystem::path file) : machine_(machine), file_(std::move(file)) {}

  // Where the user names no device: that of the file, else this machine's. Throws InputError.
  [[nodiscard]] Device default_device(DeviceKind kind);

  // Where the device is in this machine, it times what has not been timed. Elsewhere it uses what was brought here.
  // Throws InputError where there is neither, and Interrupted.
  [[nodiscard]] BenchmarkPricing price(const Trace& trace, const Device& device);

  // Whether price() would find the device or its timings.
  [[nodiscard]] bool can_price(const Device& device);

 private:
  [[nodiscard]] bool is_here(const Device& device);
  [[nodiscard]] TimingFile time_here(const Trace& trace, const Device& device);
  [[nodiscard]] std::vector<TimingFile> brought_for(const Device& device) const;
  [[nodiscard]] TimingFile best_brought(const Trace& trace, const Device& device);

  Machine& machine_;
  std::filesystem::path file_;
  std::set<std::string> timed_now_;  // by key_of()
};

}  // namespace steptime
