#include "costmodel/calibrated/operator_cost.h"

#include <algorithm>

#include "steptime/collectives.h"
#include "steptime/host_operators.h"

namespace steptime::calibrated {
namespace {

// Azure's nvbandwidth runs reach 81% to 83% of the link's rate with pinned memory, on PCIe 4 and 5 alike. A profile
// on an H100 shows 11 GB/s from pageable memory, which the driver copies through a pinned buffer.
KernelCost transfer_cost(const Device& device, const Operator& op, const Kernel& kernel) {
  const Calibration measured = device.calibration.value_or(Calibration());
  const double pinned = measured.pinned_link.value > 0 ? measured.pinned_link.value : 0.82 * device.host_link.value;
  const double pageable = measured.pageable_link.value > 0 ? measured.pageable_link.value : std::min(pinned, 11e9);
  const bool is_pageable =
      std::ranges::any_of(op.inputs(), [](const TensorMeta* t) { return t->place == Place::host; });
  const Seconds latency = Microseconds{2} * kernel.launches;
  const Seconds transfer = kernel.traffic / PerSecond<Bytes>{is_pageable ? pageable : pinned};
  return {.latency = latency,
          .transfer = transfer,
          .unhidden = std::min(latency, transfer),
          .traffic = kernel.traffic,
          .launches = kernel.launches,
          .engine = kernel.kind == KernelClass::host_to_device ? Engine::host_to_device : Engine::device_to_host,
          .occupies_host = is_pageable};
}

// The host's work for an operator beyond that for an elementwise one: descriptors, heuristics and workspaces. These
// are from profiles of torch 2.6 on a server, less the third that the profiler adds; those for lists are assumed.
Seconds further_host_time(const Operator& op, const Work& work) {
  double most = 0;
  for (const Kernel& kernel : work.kernels) {
    const double microseconds = [&]() -> double {
      switch (kernel.kind) {
        case KernelClass::convolution:
        case KernelClass::depthwise_convolution:
        case KernelClass::recurrent: return op.name.ends_with("backward") ? 45 : 25;
        case KernelClass::matmul: return 12;
        case KernelClass::attention: return 20;
        case KernelClass::normalization:
          return op.name.find("batch_norm") != std::string::npos ? 18
                 : op.name.find("softmax") != std::string::npos  ? 0
                                                                 : 7;
        case KernelClass::reduction:
        case KernelClass::pooling:
        case KernelClass::indexing:
        case KernelClass::sorting: return 5;
        case KernelClass::multi_tensor:
          return (0.4 * static_cast<double>(op.inputs().size())) +
                 (op.name.ends_with('_') ? 0 : 1.5 * static_cast<double>(op.outputs.size()));
        default: return 0;
      }
    }();
    most = std::max(most, microseconds);
  }
  const Seconds time = Microseconds{most};
  return time;
}

}  // namespace

OperatorCost operator_cost(const Chip& chip, const Operator& op, const Trace& trace,
                           const std::function<KernelCost(const KernelModel&)>& cost_of) {
  if (op.runs_on_host()) return host_operator_cost(chip.device, op);
  if (const auto collective = collective_of(op))
    return collective_cost(fabric_of(chip.device, trace.world), *collective, /*fitted=*/true);
  DeviceWork on_device = work_on(chip.device, op, trace);
  OperatorCost cost{.host = further_host_time(op, on_device.work),
                    .matmul_flops = on_device.work.matmul_flops,
                    .modelled = on_device.modelled,
                    .assumptions = std::move(on_device.assumptions)};
  for (const Kernel& kernel : on_device.work.kernels) {
    if (kernel.kind == KernelClass::host_to_device || kernel.kind == KernelClass::device_to_host) {
      cost.kernels.push_back(transfer_cost(chip.device, op, kernel));
      continue;
    }
    for (const KernelModel& model : kernel_models(chip, op, kernel)) cost.kernels.push_back(cost_of(model));
  }
  return cost;
}

}  // namespace steptime::calibrated
