// The functions that run things for real.

#include "estimator/measure/operator_key.h"
#include "estimator/runner/observer.h"
#include "estimator/runner/replay.h"
#include "estimator/runner/timing_loop.h"
#include "python/binding/seam.h"
#include "tracer/virtual_gpu/session.h"

namespace steptime::device_api {

using namespace real;

// A trace's launches in order, each on inputs of its own.
struct StepReplay {
  StepReplay(Trace recorded, c10::Device device) : trace(std::move(recorded)) {
    Bytes total;
    for (const Operator& op : trace.operators) total.count += footprint_of(op).count;
    require_room(total, device);
    replays.reserve(trace.operators.size());
    for (const Operator& op : trace.operators) replays.emplace_back(op, device);
  }

  void run_next_step() {
    std::optional<Flags> flags;
    for (const Event& event : trace.steps[steps_run++ % trace.steps.size()].events) {
      const auto* launch = std::get_if<Launch>(&event);
      if (launch == nullptr) continue;
      if (const Flags& wanted = trace.operators[launch->op].flags; flags != wanted) apply_flags(flags.emplace(wanted));
      replays[launch->op].run();
    }
  }

  Trace trace;
  std::vector<Replay> replays;
  std::size_t steps_run = 0;
};

extern "C" {

void steptime_time_operators(const Trace* trace, std::uint64_t first, double sustain, TimingTools tools) {
  attempt([&] {
    const SamplingPlan plan{.once = sustain < 0, .sustain = Seconds{std::max(sustain, 0.0)}};
    time_each(std::span(trace->operators).subspan(first), trace->gpu, plan,
              {tools.spin, tools.python_calls, reinterpret_cast<PrepareDirectCall>(tools.direct), tools.why_not_direct,
               tools.say});
  });
}

StepReplay* steptime_prepare_replay(const Trace* trace, const char* hardware) {
  return attempt([&] { return new StepReplay(*trace, device_of(gpu_from_json(hardware))); });
}

void steptime_replay_step(StepReplay* replay) {
  attempt([&] { replay->run_next_step(); });
}

void steptime_begin_observing(const char* hardware) {
  attempt([&] { begin_observing(gpu_from_json(hardware)); });
}

void steptime_stop_observing() noexcept { stop_observing(); }

LastStep steptime_last_step() {
  return attempt([] {
    const auto found = vgpu::SessionLock()->recorder.watch.steps();
    if (!found) return LastStep{};
    const std::vector<Progress>& edges = found->edges;
    return LastStep{true, found->rule, edges.size() > 1 ? edges[edges.size() - 2].launches : 0, edges.back().launches};
  });
}

Array<double> steptime_launch_seconds() {
  return attempt([] {
    static std::vector<double> seconds;
    seconds = launch_seconds();
    return Array<double>{seconds.data(), seconds.size()};
  });
}

std::int64_t steptime_cpu_bytes() noexcept { return cpu_bytes(); }

std::int64_t steptime_cpu_peak_bytes() noexcept { return cpu_peak_bytes(); }

void steptime_reset_cpu_peak() noexcept { reset_cpu_peak(); }
}

}  // namespace steptime::device_api
