#include "estimator/timeline/xla_graphs.h"

#include <algorithm>
#include <map>
#include <utility>

#include "costmodel/tpu.h"

namespace steptime {

XlaGraphs::XlaGraphs(const Trace& traced, std::span<const OperatorCost> traced_costs, const HostModel& host)
    : trace{.sync_sites = traced.sync_sites}, costs(traced_costs.begin(), traced_costs.end()) {
  costs.push_back({.kernels = {{.latency = host.launch, .engine = Engine::host}}});
  trace.sync_sites.emplace_back();  // where blocking launches wait
  for (const Step& step : traced.steps) rewrite(traced, step, host.blocking_launches);
}

void XlaGraphs::rewrite(const Trace& traced, const Step& step, bool waits_for_graphs) {
  std::vector<Event>& events = trace.steps.emplace_back(Step{.weight = step.weight}).events;
  std::vector<std::size_t>& origins = origins_.emplace_back();
  const auto emit = [&](const Event& event, std::size_t origin) {
    events.push_back(event);
    origins.push_back(origin);
  };
  std::vector<std::size_t> noted;
  const auto run_graph = [&] {
    for (const std::size_t origin : noted) {
      const auto& launch = std::get<Launch>(step.events[origin]);
      // The next batch is copied on a stream of its own, while the step before it runs.
      const bool uploads =
          std::ranges::count(costs[launch.op].kernels, Engine::host_to_device, &KernelCost::engine) > 0;
      const GraphPart part = origin == noted.front() ? GraphPart::first : GraphPart::later;
      emit(Launch{.op = launch.op, .phase = launch.phase, .stream = uploads ? 1 : 0, .graph = part}, origin);
    }
    if (waits_for_graphs && !noted.empty())
      emit(HostSync{.site = static_cast<int>(traced.sync_sites.size())}, noted.back());
    noted.clear();
  };
  const int noting = static_cast<int>(costs.size()) - 1;
  for (std::size_t i = 0; i < step.events.size(); ++i) {
    const auto* launch = std::get_if<Launch>(&step.events[i]);
    if (const auto* sync = std::get_if<HostSync>(&step.events[i])) {
      if (!cuts_graph(traced.sync_sites.at(sync->site))) continue;
      run_graph();
      emit(*sync, i);
    } else if (launch == nullptr || traced.operators[launch->op].runs_on_host()) {
      emit(step.events[i], i);
    } else if (const Operator& op = traced.operators[launch->op]; op.name == graph_cut) {
      run_graph();
    } else {
      const bool is_compiled = launch->graph != GraphPart::none || op.is(Trait::compiled);
      if (!is_compiled) emit(Launch{.op = noting, .phase = launch->phase, .host_calls = launch->host_calls}, i);
      if (!costs[launch->op].kernels.empty()) noted.push_back(i);
    }
  }
  run_graph();
}

Schedule XlaGraphs::in_traced_order(Schedule schedule) const {
  const Step& usual = usual_step(trace.steps);
  const std::vector<std::size_t>& origins = origins_[&usual - trace.steps.data()];
  std::map<std::size_t, KernelSpan> notes;  // by traced event
  for (KernelSpan span : std::exchange(schedule.kernels, {})) {
    const bool is_note = std::get<Launch>(usual.events[span.event]).op == std::ssize(costs) - 1;
    span.event = origins[span.event];
    if (is_note) {
      notes[span.event] = span;
      continue;
    }
    if (const auto note = notes.find(span.event); note != notes.end()) {
      span.host_start = note->second.host_start;
      span.host_end = note->second.host_end;
    }
    schedule.kernels.push_back(span);
  }
  std::erase_if(schedule.waits, [&](const WaitSpan& wait) {
    return std::get<HostSync>(usual.events[wait.event]).site == std::ssize(trace.sync_sites) - 1;
  });
  for (WaitSpan& wait : schedule.waits) wait.event = origins[wait.event];
  return schedule;
}

}  // namespace steptime
