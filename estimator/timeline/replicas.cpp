// Ranks work on one sample where they split the weights between them. They then sum partial products in the forward
// pass, and have no gradients in common. Ranks that average their gradients are replicas, whatever else they sum.
#include "estimator/timeline/replicas.h"

#include <algorithm>
#include <map>
#include <set>

#include "estimator/timeline/launches.h"
#include "steptime/work.h"

namespace steptime {
namespace {

using Ranks = std::vector<std::int64_t>;

bool sums_over_ranks(const Operator& op) {
  return (op.name == "nccl::all_reduce" || op.name == "nccl::reduce_scatter") && !op.inputs().empty();
}

// A vocabulary that is split is looked up in parts, too.
bool applies_weights(const Operator& op) {
  if (op.name == "aten::index_select" || op.is(Trait::compiled) || op.declared) return true;
  const std::optional<Work> work = work_of(op);
  return !work || work->matmul_flops.count > 0;
}

double bytes_held(std::span<const Event> events, Role role) {
  double bytes = 0;
  for (const Event& event : events) {
    const auto* block = std::get_if<Allocate>(&event);
    if (block != nullptr && block->role == role) bytes += static_cast<double>(block->bytes);
  }
  return bytes;
}

// Of those that last beyond their pass; with no such in the step, they are kept between steps, one for each parameter.
double gradient_bytes(const Trace& trace) {
  const double parameters = trace.history ? bytes_held(trace.history->events, Role::parameter) : 0;
  const double gradients = bytes_held(usual_step(trace.steps).events, Role::gradient);
  return gradients > 0 ? std::min(gradients, parameters) : parameters;
}

// A later stage of a pipeline begins with what it receives.
int stages_in(const Trace& trace) {
  const auto begins_by_receiving = [&](const OtherRank& other) {
    for (const Launch& launch : launches_in(usual_step(other.steps))) {
      const std::string& name = trace.operators[launch.op].name;
      if (name == "nccl::send" || name == "nccl::recv") return name == "nccl::recv";
    }
    return false;
  };
  return 1 + static_cast<int>(std::ranges::count_if(trace.other_ranks, begins_by_receiving));
}

}  // namespace

int replicas_in(const Trace& trace) {
  if (trace.replicas > 0) return trace.replicas;
  if (trace.world.gpus == 1 || !trace.stream_devices.empty()) return 1;
  std::set<int> seen;
  std::set<double> products;  // their elements
  std::set<double> partial_sums;
  std::set<Ranks> splitting;
  std::map<Ranks, double> gradients_summed;
  for (const Launch& launch : launches_in(usual_step(trace.steps))) {
    const Operator& op = trace.operators[launch.op];
    const bool in_model = launch.phase == Phase::forward && !trace.modules[launch.module].empty();
    if (!sums_over_ranks(op)) {
      if (!in_model || op.is(Trait::collective) || !seen.insert(launch.op).second || !applies_weights(op)) continue;
      for (const TensorMeta& output : op.outputs) products.insert(output.numel());
      continue;
    }
    const TensorMeta& summed = *std::ranges::max(op.inputs(), {}, &TensorMeta::numel);
    if (in_model && summed.dim() > 1 && products.contains(summed.numel())) {
      splitting.insert(op.integers("ranks"));
      partial_sums.insert(summed.numel());
    } else if (!in_model &&
               (summed.dim() == 1 || launch.phase != Phase::backward || !partial_sums.contains(summed.numel()))) {
      gradients_summed[op.integers("ranks")] += op.number("bytes");
    }
  }
  constexpr double least_share = 0.25;  // they may be sent in half precision; those of norms alone are far less
  const double enough = least_share * gradient_bytes(trace);
  std::size_t sharing = 1;
  for (const Ranks& group : splitting) {
    const bool are_replicas = std::ranges::any_of(gradients_summed, [&](const auto& summed) {
      return summed.second > enough && std::ranges::includes(summed.first, group);
    });
    if (!are_replicas) sharing = std::max(sharing, group.size());
  }
  return std::max(trace.world.gpus / static_cast<int>(sharing) / stages_in(trace), 1);
}

}  // namespace steptime
