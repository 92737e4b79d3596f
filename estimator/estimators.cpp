#include "estimator/estimators.h"

#include <fmt/format.h>

namespace steptime {

Estimators::Estimators(const DeviceChoice& choice)
    : kind_(choice.device.empty() ? std::nullopt : std::optional(device_kind_named(choice.device))),
      has_file_(!choice.benchmarks.empty()),
      cluster_(choice.cluster),
      machine_(choice.machine),
      benchmark_(machine_, choice.benchmarks) {}

std::vector<Device> Estimators::devices(const std::string& gpus, const Trace* trace, std::string_view estimator) {
  const bool on_cpu =
      kind_ == DeviceKind::cpu || (!kind_ && trace != nullptr && kind_of(trace->gpu) == DeviceKind::cpu);
  if (gpus.empty() && on_cpu && trace != nullptr) machine_.use_threads_of(*trace);
  std::vector<Device> devices;
  if (!gpus.empty()) {
    devices = find_devices(gpus);
  } else if (on_cpu || kind_ || has_file_ || (trace == nullptr && estimator == "benchmark")) {
    devices = {benchmark_.default_device(on_cpu ? DeviceKind::cpu : DeviceKind::cuda)};
  } else {
    devices = own_devices(trace);
  }
  for (Device& device : devices) {
    device.cluster = cluster_;
    if (kind_ && kind_of(device.identity) != kind_) {
      throw InputError(fmt::format("--device {} does not go with {}; leave out one of them", name_of(*kind_),
                                   gpus.empty() ? "benchmarks of " + device.identity.id : "--gpu " + gpus));
    }
  }
  return devices;
}

std::optional<Pricing> Estimators::add(Report& report, const Trace& trace, const Device& device,
                                       const EstimateOptions& options) {
  try {
    if (options.estimator == "benchmark") {
      const BenchmarkPricing priced = benchmark_.price(trace, device);
      add_benchmark_result(report, trace, device, priced, options);
      return priced.pricing;
    }
    Pricing pricing = price(trace, device, options.estimator.empty() ? best_model_for(device) : options.estimator);
    add_result(report, trace, device, pricing, options);
    return pricing;
  } catch (const Unsupported& refusal) {
    report.source = trace.source;
    report.torch_version = trace.torch_version;
    report.refused.push_back({.gpu = device.identity.id, .reason = refusal.what()});
    return std::nullopt;
  }
}

std::vector<Device> own_devices(const Trace* trace) {
  if (trace == nullptr) throw InputError("name a GPU, as in --gpu h100; 'steptime gpus' lists them");
  if (auto own = known_device_named(trace->gpu.id)) return {*own};
  throw InputError(fmt::format("the file's own device ({}) is not in the table; name a GPU or a device file with --gpu",
                               trace->gpu.name.empty() ? "which it does not name" : trace->gpu.name));
}

void check_options(EstimateOptions options, const DeviceChoice& choice) {
  if (options.estimator.empty()) options.estimator = default_estimator;
  options.check();
  choice.cluster.check();
  if (!choice.benchmarks.empty() && options.estimator != "benchmark")
    throw InputError("a file of benchmarks is for --estimator benchmark");
}

}  // namespace steptime
