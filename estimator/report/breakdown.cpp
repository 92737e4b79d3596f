#include <algorithm>
#include <map>
#include <numeric>

#include "costmodel/tpu.h"
#include "estimator/report/module_names.h"
#include "estimator/report/result_parts.h"
#include "estimator/timeline/launches.h"
#include "tracer/format/ranks.h"

namespace steptime {
namespace {

constexpr auto communication = static_cast<std::size_t>(Bound::communication);

struct Tally {
  std::array<Seconds, bound_count> time{};
  double calls = 0;

  void add(const Tally& other, double times = 1) {
    for (std::size_t i = 0; i < bound_count; ++i) time.at(i) += other.time.at(i) * times;
    calls += other.calls * times;
  }
  [[nodiscard]] Seconds total() const { return std::accumulate(time.begin(), time.end(), Seconds{}); }
  [[nodiscard]] Bound bound() const { return static_cast<Bound>(std::ranges::max_element(time) - time.begin()); }
};

Tally one_call(const OperatorCost& cost) {
  Tally tally{.calls = 1};
  for (const KernelCost& kernel : cost.kernels)
    tally.time.at(static_cast<std::size_t>(kernel.bound())) += kernel.total();
  return tally;
}

std::vector<Share> ranked(const std::map<std::string, Tally>& tallies, Seconds total, double steps) {
  std::vector<Share> shares;
  for (const auto& [name, tally] : tallies) {
    if (tally.calls == 0) continue;
    shares.push_back({.name = name,
                      .time = tally.total() / steps,
                      .fraction = total > Seconds{} ? tally.total() / total : 0,
                      .calls = tally.calls / steps,
                      .bound = tally.bound()});
  }
  std::ranges::stable_sort(shares, std::greater{}, &Share::time);
  return shares;
}

void add_syncs(Result& result, const Trace& trace, std::span<const StepTiming> timings) {
  for (const SyncSite& site : trace.sync_sites) result.syncs.push_back({.site = site});
  const std::vector<double> shares = shares_of(trace.steps);
  for (std::size_t step = 0; step < timings.size(); ++step) {
    for (const Event& event : trace.steps[step].events) {
      if (const auto* sync = std::get_if<HostSync>(&event)) result.syncs[sync->site].count += shares[step];
    }
    for (std::size_t site = 0; site < timings[step].waits.size(); ++site)
      result.syncs[site].wait += timings[step].waits[site] * shares[step];
  }
  const bool is_lazy = kind_of(result.gpu) == DeviceKind::tpu;
  std::erase_if(result.syncs,
                [&](const SyncShare& sync) { return sync.count == 0 || (is_lazy && !cuts_graph(sync.site)); });
  std::ranges::stable_sort(result.syncs, std::greater{}, &SyncShare::wait);
}

}  // namespace

void add_breakdown(Result& result, const Trace& trace, std::span<const OperatorCost> costs,
                   std::span<const StepTiming> timings) {
  const double steps = pooled_weight(trace);
  std::vector<Tally> per_call(costs.size());
  std::ranges::transform(costs, per_call.begin(), one_call);
  std::vector<double> calls(costs.size());
  std::vector<Tally> by_module(trace.modules.size());
  Tally optimizer;
  Tally collectives;
  for (const auto& [step, weight] : pooled_steps(trace)) {
    for (const Launch& launch : launches_in(*step)) {
      calls[launch.op] += weight;
      const Tally& call = per_call[launch.op];
      Tally& owner = launch.phase == Phase::optimizer ? optimizer : by_module[launch.module];
      (call.time.at(communication) > Seconds{} ? collectives : owner).add(call, weight);
    }
  }
  add_syncs(result, trace, timings);

  Tally all;
  Tally on_gpu;
  std::map<std::string, Tally> operators;
  std::map<std::string, Tally> unmodelled;
  for (std::size_t i = 0; i < costs.size(); ++i) {
    const std::string& name = trace.operators[i].name;
    all.add(per_call[i], calls[i]);
    if (!trace.operators[i].runs_on_host()) on_gpu.add(per_call[i], calls[i]);
    operators[name].add(per_call[i], calls[i]);
    if (!costs[i].modelled) unmodelled[name].add(per_call[i], calls[i]);
    result.matmul_flops.count += costs[i].matmul_flops.count * calls[i];
    for (const KernelCost& kernel : costs[i].kernels) {
      result.launches += kernel.launches * calls[i] / steps;
      if (kernel.engine == Engine::host_to_device)
        result.host_to_device.count += kernel.traffic.count * calls[i] / steps;
      if (kernel.engine == Engine::device_to_host)
        result.device_to_host.count += kernel.traffic.count * calls[i] / steps;
    }
  }
  result.matmul_flops.count /= steps;

  std::map<std::string, Tally> modules{{"(optimizer)", optimizer}, {"(collectives)", collectives}};
  for (std::size_t i = 0; i < by_module.size(); ++i) {
    modules[module_row(trace.modules[i])].add(by_module[i]);
  }
  result.modules = ranked(modules, all.total(), steps);
  result.operators = ranked(operators, all.total(), steps);
  result.unmodelled = ranked(unmodelled, all.total(), steps);
  std::ranges::transform(on_gpu.time, result.time_by_bound.begin(), [&](Seconds time) { return time / steps; });
  // The host is the bound when the GPU waits for longer than any one of its own limits holds it.
  // Collectives run beside the rest, so their sum says nothing.
  const Seconds idle = result.step - result.gpu_busy - result.bubble;
  on_gpu.time.at(communication) = {};
  result.bound = idle > std::ranges::max(on_gpu.time) / steps ? "host" : name_of(on_gpu.bound());
}

}  // namespace steptime
