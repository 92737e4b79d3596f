// What the page and the timeline file both draw.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "estimator/report/pictures.h"
#include "estimator/report/text_layout.h"
#include "steptime/memory.h"

namespace steptime {

// To the nanosecond, which keeps the files small.
inline double microseconds(Seconds time) { return std::round(time.count() * 1e9) / 1e3; }

// A rank's usual step, in the steady state.
struct ScheduledStep {
  [[nodiscard]] const Launch& launch(const KernelSpan& span) const { return std::get<Launch>(events[span.event]); }
  [[nodiscard]] const KernelCost& cost(const KernelSpan& span) const {
    return costs[launch(span).op].kernels[span.kernel];
  }

  [[nodiscard]] std::string cause(const WaitSpan& wait) const {
    const SyncSite& site = trace.sync_sites[std::get<HostSync>(events[wait.event]).site];
    return site.location.empty() ? site.cause : fmt::format("{} at {}", site.cause, site.location);
  }

  // Each point with the start of its launch's first kernel.
  template <class Visit>
  void each_memory_point(const Visit& visit) const {
    for (const MemoryPoint& point : memory) {
      const auto span = std::ranges::lower_bound(schedule.kernels, point.event, {}, &KernelSpan::event);
      if (span != schedule.kernels.end()) visit(span->start, point);
    }
  }

  const Trace& trace;
  const std::vector<Event>& events;
  const std::vector<OperatorCost>& costs;
  int rank = 0;
  Schedule schedule;
  std::vector<MemoryPoint> memory{};  // of the fullest device, where it has several

  [[nodiscard]] std::int64_t peak_bytes() const;
  [[nodiscard]] std::string stream_name(int stream) const;
};

// One for each traced rank.
[[nodiscard]] std::vector<ScheduledStep> scheduled_steps(const PricedStep& step);

inline std::string input_shapes(const Operator& op) {
  constexpr std::size_t most_shown = 4;
  return first_few(input_texts(op, "\u00D7"), most_shown, ", ");
}

}  // namespace steptime
