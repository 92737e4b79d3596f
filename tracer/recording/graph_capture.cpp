#include "tracer/recording/graph_capture.h"

#include <utility>

#include "steptime/error.h"

namespace steptime {

GraphPart GraphCapture::take_part() {
  return next_part_ == GraphPart::none ? GraphPart::none : std::exchange(next_part_, GraphPart::later);
}

void GraphCapture::begin(const RunLog& log) {
  if (began_at_) throw InputError("a CUDA graph is already being captured");
  began_at_ = log.now();
}

int GraphCapture::end(const RunLog& log, const ModuleStack& modules) {
  const std::optional<Progress> began = std::exchange(began_at_, std::nullopt);
  if (!began) throw InputError("no CUDA graph is being captured");
  CapturedGraph& graph = graphs.emplace_back();
  for (std::size_t i = began->events; i < log.position(); ++i) {
    const Event& event = log.events[i];
    if (std::holds_alternative<Launch>(event) || std::holds_alternative<EventRecord>(event) ||
        std::holds_alternative<EventWait>(event)) {
      graph.events.push_back(event);
    }
  }
  const std::span<const TopLevelCall> calls = modules.calls_between(began->events, log.position() + 1);
  graph.calls.assign(calls.begin(), calls.end());
  graph.scratch_bytes = log.peak_between(*began, log.position()) - log.now().resident_bytes;
  return static_cast<int>(graphs.size()) - 1;
}

}  // namespace steptime
