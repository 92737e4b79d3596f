#include "steptime/host_model.h"

#include <algorithm>

#include "costmodel/calibrated/coefficients.h"

namespace steptime {
namespace {

// What an operator costs the host beyond an elementwise one.
struct FurtherCost {
  double own = 0;  // in PyTorch's code, as a multiple of the elementwise one's: see benchmarks/host_costs.py
  // In cuBLAS, cuDNN and the driver: what is left over in profiles of torch 2.6 on a server, less the third that the
  // profiler adds.
  double library_microseconds = 0;
};

FurtherCost further_cost(const Operator& op, const Kernel& kernel) {
  constexpr double per_listed_tensor = 0.036, per_new_tensor = 0.3;
  switch (kernel.kind) {
    case KernelClass::convolution:
    case KernelClass::depthwise_convolution:
    case KernelClass::recurrent: return {0.9, op.is(Trait::backward) ? 38.0 : 18.0};
    case KernelClass::matmul: return {op.is(Trait::adds_bias) ? 0.6 : 0.25, 9};
    case KernelClass::attention: return {2.6};
    case KernelClass::normalization:
      return op.is(Trait::batch_norm) ? FurtherCost{1.4, 7.5} : FurtherCost{op.is(Trait::softmax) ? 0 : 1.2};
    case KernelClass::reduction: return {0.2};
    case KernelClass::pooling: return {0.4};
    case KernelClass::indexing:
    case KernelClass::sorting: return {0.8};
    case KernelClass::multi_tensor:
      return {(per_listed_tensor * static_cast<double>(op.inputs().size())) +
              (op.is(Trait::in_place) ? 0 : per_new_tensor * static_cast<double>(op.outputs.size()))};
    default: return {op.outputs.size() > 1 ? 0.6 : 0};  // as dropout, with its mask
  }
}

}  // namespace

HostModel calibrated_host(double slowness) { return calibrated::fitted_host(slowness).model; }

// A calibration's loops are bare, so they are held against the first guesses and not against real programs' fit.
double host_slowness_of(const Device& device) {
  if (device.cluster.host_speed > 0) return 1 / device.cluster.host_speed;
  const Calibration measured = device.calibration.value_or(Calibration());
  if (measured.host_slowness > 0) return measured.host_slowness;
  if (measured.host_launch == Seconds{}) return 1;
  const bool has_call = measured.host_call > Seconds{};
  return (measured.host_launch + measured.host_call) /
         (guessed_host.call + guessed_host.launch + (has_call ? HostModel().call : Seconds{}));
}

// The operators' times hold their own dispatch, so only what Python and autograd add is left.
HostModel cpu_host(const Device& device) {
  const Calibration measured = device.calibration.value_or(Calibration());
  return {.call = measured.host_call,
          .launch = std::max(measured.host_launch - measured.smallest_kernel - measured.host_call, Seconds{}),
          .further_launch = {},
          .kernel_gap = {},
          .wake_up = {},
          .runs_kernels = true};
}

Seconds further_host_time(const Operator& op, const Work& work) {
  constexpr Seconds elementwise =
      guessed_host.call + guessed_host.launch - guessed_host.further_launch;  // less the driver's launch
  Seconds most{};
  for (const Kernel& kernel : work.kernels) {
    const auto [own, library] = further_cost(op, kernel);
    most = std::max<Seconds>(most, (elementwise * own) + Microseconds{library});
  }
  return most;
}

}  // namespace steptime
