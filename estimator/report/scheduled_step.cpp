#include "estimator/report/scheduled_step.h"

#include <numeric>

#include "tracer/format/ranks.h"

namespace steptime {
namespace {

std::int64_t peak_in(std::span<const MemoryPoint> points) {
  std::int64_t peak = 0;
  for (const MemoryPoint& point : points)
    peak = std::max(peak, std::accumulate(point.allocated.begin(), point.allocated.end(), std::int64_t{0}));
  return peak;
}

// From among one device's events to among them all.
void renumber_points(std::vector<MemoryPoint>& points, const Trace& whole, const TracedGpu& gpu) {
  const std::vector<Event>& all = usual_step(whole.steps).events;
  const std::vector<Event>& own = usual_step(gpu.trace.steps).events;
  auto place = all.begin();
  for (MemoryPoint& point : points) {
    place = std::find(place, all.end(), own.at(point.event));
    point.event = place - all.begin();
    if (place != all.end()) ++place;
  }
}

}  // namespace

std::int64_t ScheduledStep::peak_bytes() const { return peak_in(memory); }

std::string ScheduledStep::stream_name(int stream) const {
  if (trace.stream_devices.empty()) return fmt::format("GPU stream {}", stream);
  return fmt::format("GPU {} stream {}", device_of(trace, stream), stream);
}

std::vector<ScheduledStep> scheduled_steps(const PricedStep& step) {
  const Trace& trace = *step.trace;
  const auto profile_of = [&](const Trace& part) {
    return memory_profile(part, step.device.identity, step.device.context_bytes.value_or(context_bytes));
  };
  std::vector<ScheduledStep> steps;
  for (Schedule& schedule : schedules(trace, step.pricing.costs, step.pricing.host)) {
    steps.push_back({.trace = trace,
                     .events = usual_step(*steps_by_rank(trace)[steps.size()]).events,
                     .costs = step.pricing.costs,
                     .rank = steps.empty() ? 0 : trace.other_ranks[steps.size() - 1].rank,
                     .schedule = std::move(schedule)});
  }
  const std::vector<TracedGpu> gpus = gpus_apart(trace);
  if (gpus.empty()) steps[0].memory = profile_of(trace);
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    std::vector<MemoryPoint> points = profile_of(gpus[i].trace);
    if (steps.size() == 1) renumber_points(points, trace, gpus[i]);
    ScheduledStep& owner = steps[std::min(i, steps.size() - 1)];
    if (peak_in(points) > owner.peak_bytes()) owner.memory = std::move(points);
  }
  return steps;
}

}  // namespace steptime
