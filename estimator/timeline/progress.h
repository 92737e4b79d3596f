// How far one process has come on the timeline.
#pragma once

#include <algorithm>
#include <map>

#include "steptime/timeline.h"

namespace steptime {

using Spans = std::vector<std::pair<Seconds, Seconds>>;

// Times count from the start of the first step that was played.
struct Progress {
  Seconds host{};
  Seconds gpu_done{};              // when the last kernel on any stream ends
  std::map<int, Seconds> streams;  // when the last kernel on each ends
  std::map<int, Seconds> events;   // when each CUDA event fires

  // Of the step that is being played.
  Seconds step_start{};
  StepTiming timing;
  std::map<int, Spans> busy;     // by device
  Schedule* schedule = nullptr;  // null unless each kernel's times are wanted

  // When everything so far is done. Whatever moves this on is what the step is waiting for.
  [[nodiscard]] Seconds frontier() const { return std::max(host, gpu_done); }
  void charge_to(Phase phase, Seconds earlier_frontier) {
    timing.phases.at(static_cast<std::size_t>(phase)) += frontier() - earlier_frontier;
  }
};

}  // namespace steptime
