#include "costmodel/host_operators.h"

#include <fmt/format.h>

#include <algorithm>

namespace steptime {
namespace {

// Assumed, for the 8 to 16 cores that come with one GPU. A single core streams about 10 GB/s, and a socket 100 or more.
constexpr PerSecond<Bytes> usual_host_memory{30e9};
constexpr PerSecond<Flops> usual_host_matmul{500e9};
// PyTorch draws them on one thread. A 2.6 GHz Xeon takes 7 to 8 ns for each, uniform or normal; newer ones take less.
constexpr Microseconds host_random_number{0.005};

bool is_host_measured(const Device& device) { return device.calibration && device.calibration->host_memory.value > 0; }

std::pair<PerSecond<Bytes>, PerSecond<Flops>> host_rates(const Device& device) {
  const Calibration measured = device.calibration.value_or(Calibration());
  return {measured.host_memory.value > 0 ? measured.host_memory : usual_host_memory,
          measured.host_matmul.value > 0 ? measured.host_matmul : usual_host_matmul};
}

// The work rules count a GPU's traffic, and the host's kernels make the same passes over their data.
Work work_as_on_gpu(Operator op) {
  op.name.replace(0, host_prefix.size(), "aten::");
  for (Argument& argument : op.arguments) {
    for (Item& item : argument.items) {
      if (auto* tensor = std::get_if<TensorMeta>(&item)) tensor->place = Place::gpu;
    }
  }
  for (TensorMeta& output : op.outputs) output.place = Place::gpu;
  try {
    if (auto work = work_of(op)) return std::move(*work);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a rule takes only what CUDA's kernel does
  }
  return fallback_work(op);
}

}  // namespace

OperatorCost host_operator_cost(const Device& device, const Operator& op) {
  const auto [memory_rate, matmul_rate] = host_rates(device);
  const Work work = work_as_on_gpu(op);
  KernelCost cost{.compute = work.matmul_flops / matmul_rate, .launches = 0, .engine = Engine::host};
  for (const Kernel& kernel : work.kernels) cost.traffic.count += kernel.traffic.count;
  cost.memory = cost.traffic / memory_rate;
  const bool draws =
      op.name.starts_with("host::rand") || std::ranges::count(op.arguments, "generator", &Argument::name) > 0;
  if (draws && !op.outputs.empty()) cost.compute += host_random_number * op.output().numel();
  return {.kernels = {cost}};
}

// A judgement. Even on a measured host, tensors may sit in a cache, or in pages that have yet to be mapped.
std::array<double, 2> host_operator_range_factors(const Device& device) {
  return is_host_measured(device) ? std::array{0.5, 2.0} : std::array{0.3, 3.0};
}

std::string describe_host_roofline(const Device& device) {
  const auto [memory_rate, matmul_rate] = host_rates(device);
  return fmt::format("{:.3g} GB/s and {:.0f} GFLOP/s, {}", memory_rate.value / 1e9, matmul_rate.value / 1e9,
                     is_host_measured(device) ? "as calibrated"
                                              : "which is assumed and may be off threefold ('steptime calibrate' "
                                                "measures it; torchrun gives each process one thread by default)");
}

}  // namespace steptime
