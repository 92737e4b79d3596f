// The functions that run things for real. python/steptime/_real/library.py declares them.

#include "estimator/measure/operator_key.h"
#include "estimator/runner/observer.h"
#include "estimator/runner/replay.h"
#include "estimator/runner/timing_loop.h"
#include "python/binding/c_call.h"
#include "tracer/virtual_gpu/session.h"

namespace steptime::real {
namespace {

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

}  // namespace

extern "C" {

// The trace lists the operators, and its GPU is the device. `sustain` is in seconds; a negative one means "once".
const char* steptime_time_operators(const Trace* trace, std::size_t first, double sustain, const WorkerTools* tools) {
  return answer([&] {
    const SamplingPlan plan{.once = sustain < 0, .sustain = Seconds{std::max(sustain, 0.0)}};
    time_each(std::span(trace->operators).subspan(first), trace->gpu, plan, *tools);
  });
}

const char* steptime_prepare_replay(const Trace* trace, const char* hardware, StepReplay** replay) {
  return answer([&] { *replay = new StepReplay(*trace, device_of(gpu_from_json(hardware))); });
}

const char* steptime_replay_step(StepReplay* replay) {
  return answer([&] { replay->run_next_step(); });
}

const char* steptime_begin_observing(const char* hardware) {
  return answer([&] { begin_observing(gpu_from_json(hardware)); });
}

void steptime_stop_observing() { stop_observing(); }

// The rule, how many of its boundaries make a step, and the launches up to the end of the traced steps. False where
// the run has had no step.
bool steptime_found_steps(std::int64_t* figures) {
  const auto found = vgpu::SessionLock()->recorder.watch().steps();
  if (!found) return false;
  figures[0] = static_cast<std::int64_t>(found->rule);
  figures[1] = found->edges.size() > 1 ? static_cast<std::int64_t>(found->edges.rbegin()[1].launches) : 0;
  figures[2] = static_cast<std::int64_t>(found->edges.back().launches);
  return true;
}

void steptime_launch_seconds(double* seconds, std::size_t count) {
  const std::vector<double> all = launch_seconds();
  std::copy_n(all.begin(), std::min(count, all.size()), seconds);
}

std::int64_t steptime_cpu_bytes() { return cpu_bytes(); }

std::int64_t steptime_cpu_peak_bytes() { return cpu_peak_bytes(); }

void steptime_reset_cpu_peak() { reset_cpu_peak(); }
}

}  // namespace steptime::real
