// CUDA graphs. A capture stays in the log, as warm-up, and each replay is a copy of it.
#pragma once

#include "tracer/recording/module_stack.h"
#include "tracer/recording/run_log.h"

namespace steptime {

struct CapturedGraph {
  std::vector<Event> events;
  std::vector<TopLevelCall> calls;
  std::int64_t scratch_bytes = 0;  // freed again by the capture's end, but needed at each replay
};

class GraphCapture {
 public:
  std::vector<CapturedGraph> graphs;

  // The launches while this is set count as one graph's.
  void set_in_graph(bool inside) { next_part_ = inside ? GraphPart::first : GraphPart::none; }
  [[nodiscard]] GraphPart take_part();

  [[nodiscard]] bool capturing() const { return began_at_.has_value(); }
  void begin(const RunLog& log);
  // The result is the graph's index.
  int end(const RunLog& log, const ModuleStack& modules);

 private:
  GraphPart next_part_ = GraphPart::none;
  std::optional<Progress> began_at_;
};

}  // namespace steptime
