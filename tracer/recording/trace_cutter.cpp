// Cuts the chosen steps out of a run's log.
#include <algorithm>
#include <set>
#include <unordered_map>
#include <utility>

#include "tracer/format/overloaded.h"
#include "tracer/format/ranks.h"
#include "tracer/recording/trace_cutter.h"

namespace steptime {
namespace {

class Renumbering {
 public:
  int operator()(int old) { return numbers_.try_emplace(old, static_cast<int>(numbers_.size())).first->second; }

  [[nodiscard]] bool has(int old) const { return numbers_.contains(old); }

  [[nodiscard]] std::vector<int> old_numbers() const {
    std::vector<int> olds(numbers_.size());
    for (const auto& [old, number] : numbers_) olds[number] = old;
    return olds;
  }

  template <class T>
  [[nodiscard]] std::vector<T> used_entries(const std::vector<T>& table) const {
    std::vector<T> used;
    for (const int old : old_numbers()) used.push_back(table.at(old));
    return used;
  }

 private:
  std::unordered_map<int, int> numbers_;
};

// Tensors freed together (autocast's cache, a Python set) go in the order of their addresses, which differs from run
// to run and means nothing.
void order_frees(std::vector<Event>& events) {
  const auto key = [](const Event& event) {
    return std::pair(std::get<Free>(event).bytes, std::get<Free>(event).block);
  };
  for (auto run = events.begin(); run != events.end();) {
    run = std::find_if(run, events.end(), as_block_free);
    const auto end = std::find_if_not(run, events.end(), as_block_free);
    std::ranges::sort(run, end, {}, key);
    run = end;
  }
}

// The devices on which the steps launch anything.
std::set<int> working_devices(const std::deque<Event>& log, std::span<const StepSpan> spans) {
  std::set<int> devices;
  for (std::size_t i = spans.front().begin.events; i < spans.back().end.events; ++i) {
    if (const auto* launch = std::get_if<Launch>(&log[i])) devices.insert(launch->stream / streams_per_device);
  }
  return devices;
}

}  // namespace

Trace cut_trace(Trace facts, const RunLog& log, const std::vector<std::string>& module_names,
                std::span<const StepSpan> spans, CondensedHistory history) {
  Trace trace = std::move(facts);
  Renumbering operators;
  Renumbering modules;
  Renumbering sites;
  Renumbering launch_sites;
  Renumbering streams;
  Renumbering events;
  const std::set<int> devices = working_devices(log.events, spans);
  streams(devices.empty() ? 0 : *devices.begin() * streams_per_device);  // the default stream is number 0
  const auto renumber_owner = [&](Allocate& e) {
    e.stream = streams(e.stream);
    if (e.module != Allocate::no_module) e.module = modules(e.module);
  };
  for (std::size_t i = 0; i < spans.size(); ++i) {
    std::unordered_map<std::int64_t, std::int64_t> blocks;
    std::int64_t older_block = 0;
    const Overloaded renumber{
        [&](Launch& e) {
          e.op = operators(e.op);
          e.module = modules(e.module);
          e.stream = streams(e.stream);
          if (e.site != Launch::no_site) e.site = launch_sites(e.site);
        },
        [&](HostSync& e) {
          e.site = sites(e.site);
          if (e.stream != HostSync::all_streams) e.stream = streams(e.stream);
          if (e.event != HostSync::no_event) e.event = events(e.event);
        },
        [&](Allocate& e) {
          history.numbers[e.block] = history.blocks++;
          e.block = blocks.emplace(e.block, std::ssize(blocks)).first->second;
          renumber_owner(e);
        },
        [&](Free& e) {
          if (e.empties_cache()) return;
          const auto found = blocks.find(e.block);
          if (found == blocks.end()) history.memory.older_blocks.push_back(history.numbers.at(e.block));
          e.block = found == blocks.end() ? --older_block : found->second;
        },
        [](TokenMark&) {},
        [&](auto& record_or_wait) {
          record_or_wait.event = events(record_or_wait.event);
          record_or_wait.stream = streams(record_or_wait.stream);
        },
    };
    Step& step = trace.steps.emplace_back();
    const Progress& last_end = i == 0 ? spans[0].begin : spans[i - 1].end;
    step.resident_bytes = last_end.resident_bytes;
    step.weight = spans[i].weight;
    const auto [older, lasting] = net_effect(log.events, last_end.events, spans[i].begin.events);
    step.events.assign(older.begin(), older.end());
    step.events.insert(step.events.end(), lasting.begin(), lasting.end());
    step.events.insert(step.events.end(), log.events.begin() + static_cast<std::ptrdiff_t>(spans[i].begin.events),
                       log.events.begin() + static_cast<std::ptrdiff_t>(spans[i].end.events));
    order_frees(step.events);
    for (Event& event : step.events) std::visit(renumber, event);
  }
  order_frees(history.memory.events);
  for (Event& event : std::exchange(history.memory.events, {})) {
    if (auto* allocation = std::get_if<Allocate>(&event)) renumber_owner(*allocation);
    const auto* launch = std::get_if<Launch>(&event);
    if (launch == nullptr) {
      history.memory.events.push_back(event);
    } else if (operators.has(launch->op)) {
      history.memory.launches.push_back({.position = std::ssize(history.memory.events),
                                         .op = operators(launch->op),
                                         .stream = streams(launch->stream),
                                         .in_backward = launch->phase == Phase::backward});
    }
  }
  trace.history = std::move(history.memory);
  for (const int stream : devices.size() > 1 ? streams.old_numbers() : std::vector<int>())
    trace.stream_devices.push_back(stream / streams_per_device);
  trace.launch_sites = launch_sites.used_entries(log.launch_sites);
  trace.operators = operators.used_entries(log.operators);
  trace.modules = modules.used_entries(module_names);
  trace.sync_sites = sites.used_entries(log.sync_sites);
  return trace;
}

}  // namespace steptime
