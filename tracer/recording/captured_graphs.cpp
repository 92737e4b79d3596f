// CUDA graphs that a script captures itself. The capture stays in the log, as warm-up; each replay is a copy of it.

#include "steptime/error.h"
#include "tracer/recording/recorder.h"

namespace steptime {

void Recorder::begin_capture() {
  if (capture_) throw InputError("a CUDA graph is already being captured");
  capture_ = {.position = log_.size(), .peak_bytes = allocated_bytes()};
}

Recorder::Captured Recorder::end_capture() {
  if (!capture_) throw InputError("no CUDA graph is being captured");
  const Capture capture = *capture_;
  capture_.reset();
  Graph& graph = graphs_.emplace_back();
  for (std::size_t i = capture.position; i < log_.size(); ++i) {
    const Event& event = log_[i];
    if (std::holds_alternative<Launch>(event) || std::holds_alternative<EventRecord>(event) ||
        std::holds_alternative<EventWait>(event)) {
      graph.events.push_back(event);
    }
  }
  for (const TopLevelCall& call : top_level_calls_) {
    if (call.progress.events >= capture.position) graph.calls.push_back(call);
  }
  watch_.start_over();
  return {.graph = static_cast<int>(graphs_.size()) - 1, .scratch_bytes = capture.peak_bytes - allocated_bytes()};
}

void Recorder::replay(int graph, const CallContext& context) {
  const Graph& replayed = graphs_.at(graph);
  for (TopLevelCall call : replayed.calls) {
    call.progress = now();
    if (!in_module()) top_level_calls_.push_back(call);
  }
  // The stream of the capture stands for the one that replays. Any others are branches within the graph.
  std::optional<int> captured_on;
  const auto move_to_this_stream = [&](auto& event) {
    if constexpr (requires { event.stream; }) {
      if (!captured_on) captured_on = event.stream;
      if (event.stream == *captured_on) event.stream = context.stream;
    }
  };
  enter_graph();
  for (Event event : replayed.events) {
    std::visit(move_to_this_stream, event);
    const auto* launch = std::get_if<Launch>(&event);
    if (launch == nullptr) {
      log_.push_back(event);
      continue;
    }
    log_launch(*launch);
    backward_end_ = launch->phase == Phase::backward ? std::optional(log_.size()) : std::nullopt;
  }
  leave_graph();
}

}  // namespace steptime
