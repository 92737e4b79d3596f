#include "costmodel/tpu.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "costmodel/host_operators.h"
#include "tracer/format/overloaded.h"

namespace steptime {
namespace {

// A matrix unit holds 128 x 128 weights, and rows stream through it 8 at a time. Memory is tiled likewise.
constexpr double lanes = 128, sublanes = 8;
// Assumed, as on a GPU.
constexpr double matrix_efficiency = 0.9, memory_efficiency = 0.85;

double padding_to(double size, double multiple) { return size > 0 ? std::ceil(size / multiple) * multiple / size : 1; }

// The compiler chooses which side of the result streams.
double padding_of(double m, double n, double k) {
  return padding_to(k, lanes) *
         std::min(padding_to(m, sublanes) * padding_to(n, lanes), padding_to(n, sublanes) * padding_to(m, lanes));
}

double padding_of(const Kernel& kernel) {
  const Overloaded by_shape{[](const ProductShape& s) { return padding_of(s.m, s.n, s.k); },
                            [](const ConvolutionShape& s) {  // narrow channels are packed with the filter's width
                              return padding_of(s.batch * s.out_positions, s.out_channels / s.groups,
                                                s.in_channels / s.groups * s.filter_width);
                            },
                            [](const AttentionShape& s) { return padding_to(s.width, lanes); },
                            [](std::monostate) { return 1.0; }};
  return std::visit(by_shape, kernel.shape);
}

// Of its two dimensions that tile best.
double padding_of(const TensorMeta& tensor) {
  double least = tensor.dim() > 1 ? lanes * sublanes : 1;
  for (std::size_t across = 0; across < tensor.sizes.size(); ++across) {
    for (std::size_t down = 0; down < tensor.sizes.size(); ++down) {
      if (across == down) continue;
      least = std::min(least, padding_to(static_cast<double>(tensor.sizes[across]), lanes) *
                                  padding_to(static_cast<double>(tensor.sizes[down]), sublanes));
    }
  }
  return std::min(least, sublanes);  // the compiler reshapes what is worse
}

// Fused with its neighbours, a sweep gets its largest operand in registers, and leaves its result there. One that
// reduces has to finish its pass first, so it reads that operand itself.
double fused_bytes(const Operator& op, const Kernel& kernel) {
  double largest = 0;
  double read = 0;
  for (const TensorMeta* input : op.inputs()) {
    largest = std::max(largest, input->bytes());
    read += input->bytes();
  }
  switch (kernel.kind) {
    case KernelClass::elementwise:
    case KernelClass::copy: return op.is(Trait::concatenation) ? 0 : read - largest;
    case KernelClass::multi_tensor:
      return op.is(Trait::fused_optimizer) ? kernel.traffic.count : kernel.traffic.count / 3;
    case KernelClass::normalization:
    case KernelClass::reduction: return std::min(read, kernel.traffic.count);
    default: return kernel.traffic.count;
  }
}

KernelCost tpu_kernel_cost(const Device& device, const Operator& op, const Kernel& kernel) {
  if (kernel.kind == KernelClass::host_to_device || kernel.kind == KernelClass::device_to_host) {
    return {.transfer = kernel.traffic / device.host_link,
            .traffic = kernel.traffic,
            .engine = kernel.kind == KernelClass::host_to_device ? Engine::host_to_device : Engine::device_to_host};
  }
  const auto matrix_peak = device.tensor_peaks.find("bf16");
  const bool is_product = can_use_tensor_cores(kernel.kind) && matrix_peak != device.tensor_peaks.end();
  const Seconds compute = is_product ? kernel.flops / matrix_peak->second * padding_of(kernel) / matrix_efficiency
                                     : kernel.flops / device.vector_peaks.at("fp32");
  const Bytes traffic{fused_bytes(op, kernel) * (op.outputs.empty() ? 1 : padding_of(op.outputs[0]))};
  return {.compute = compute, .memory = traffic / device.memory_bandwidth / memory_efficiency, .traffic = traffic};
}

int cuts_within_step(const Trace& trace) {
  int cuts = 0;
  int waiting = 0;  // since the last product: those at the end of a step cut nothing off
  bool has_gathered = false;
  for (const Event& event : usual_step(trace.steps).events) {
    if (const auto* sync = std::get_if<HostSync>(&event); sync != nullptr && cuts_graph(trace.sync_sites[sync->site]))
      waiting += std::exchange(has_gathered, false) ? 1 : 0;
    const auto* launch = std::get_if<Launch>(&event);
    if (launch == nullptr) continue;
    const Operator& op = trace.operators[launch->op];
    if (op.name == graph_cut) has_gathered = false;
    if (launch->phase == Phase::forward && !op.is(Trait::linear) && !op.is(Trait::convolution)) continue;
    has_gathered = op.name != graph_cut;
    cuts += std::exchange(waiting, 0);
  }
  return cuts;
}

}  // namespace

void check_tpu_world(const Device& device, World world) {
  if (kind_of(device.identity) == DeviceKind::tpu && world.gpus > 1)
    throw Unsupported(fmt::format("only one {} chip is modelled, not {}", device.identity.id, world.gpus));
}

bool cuts_graph(const SyncSite& site) {
  return site.cause != "copy to the GPU" && site.cause != "tensor from Python data";
}

OperatorCost tpu_cost(const Device& device, const Operator& op, const Trace& trace) {
  check_tpu_world(device, trace.world);
  if (op.runs_on_host()) return host_operator_cost(device, op);
  if (op.is(Trait::collective)) return {};
  DeviceWork on_device = work_on(device, op, trace);
  OperatorCost cost{.matmul_flops = on_device.work.matmul_flops,
                    .modelled = on_device.modelled,
                    .assumptions = std::move(on_device.assumptions)};
  // XLA has no fused attention of its own. A trace for a TPU has none either, but one for a GPU may.
  if (op.is(Trait::scaled_dot_product)) on_device.work = unfused_attention_work(op);
  for (const Kernel& kernel : on_device.work.kernels) cost.kernels.push_back(tpu_kernel_cost(device, op, kernel));
  return cost;
}

// All assumed. Lazy tracing makes a node for each call, and infers its shape; each run then hashes the graph.
HostModel tpu_host() {
  return {.call = Microseconds{10},
          .launch = Microseconds{20},
          .further_launch = {},
          .kernel_gap = {},
          .wake_up = Microseconds{50},
          .graph_launch = Microseconds{300},
          .graph_node = {},
          .gathers_graphs = true};
}

std::vector<Assumption> tpu_assumptions(const Trace& trace) {
  std::vector<Assumption> notes{
      {.kind = "estimator",
       .message =
           "Assumed: a roofline of one fused graph, with nothing fitted. Products run in bfloat16, padded to the "
           "matrix unit's tiles. Memory is that of eager PyTorch, without XLA's padding or its reuse of buffers.",
       .warning = true,
       .headline = "assumed"}};
  if (std::ranges::count(trace.operators, graph_cut, &Operator::name) == 0) {
    notes.push_back({.kind = "estimator",
                     .message = "What-if: this CUDA script is taken to run under PyTorch/XLA, with one graph a step."});
  }
  if (const int cuts = cuts_within_step(trace); cuts > 0) {
    notes.push_back({.kind = "graph",
                     .message = fmt::format("Reading values cuts the step into {} graphs, and the host waits for each. "
                                            "The host syncs name the lines.",
                                            cuts + 1),
                     .warning = true,
                     .headline = "graph is cut"});
  }
  const auto is_of_data = [](const Assumption& note) { return note.kind == "size"; };
  if (trace.steps.size() > 1 || trace.watched.batch_may_grow || std::ranges::any_of(trace.assumptions, is_of_data)) {
    notes.push_back({.kind = "compile",
                     .message = "Shapes or operators change between steps. XLA compiles each new graph again, which "
                                "takes seconds to minutes and is not counted; pad to a few fixed shapes.",
                     .warning = true,
                     .headline = "recompiles"});
  }
  return notes;
}

}  // namespace steptime
