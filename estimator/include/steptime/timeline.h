// Turns operator costs into a step time, by simulating the host and the GPU side by side.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "steptime/cost.h"
#include "steptime/host_model.h"
#include "steptime/trace.h"

namespace steptime {

// Totals over the calls of generate() in a step.
struct GenerationTiming {
  int calls = 0;
  int later_tokens = 0;  // after each call's first
  Seconds prefill{};     // to the first token
  Seconds decode{};
};

struct GpuTiming {
  Seconds busy{};
  Seconds bubble{};  // idle, waiting for another rank
};

// Rank 0's, but that the step lasts until every rank's has ended.
struct StepTiming {
  Seconds step{};
  Seconds gpu_busy{};
  Seconds host{};
  std::array<Seconds, 3> phases{};  // by Phase; they add up to the step
  int host_syncs = 0;
  GenerationTiming generation;
  std::vector<Seconds> waits;  // by Trace::sync_sites
  Seconds bubble{};
  std::vector<GpuTiming> gpus{};  // of each traced rank or device, where there are several
};

// When one kernel ran, from the start of its step.
struct KernelSpan {
  std::size_t event = 0;   // index into Step::events
  std::size_t kernel = 0;  // index into OperatorCost::kernels
  Seconds host_start{};    // negative where the host runs ahead, into the step before
  Seconds host_end{};
  Seconds start{};
  Seconds end{};
};

// When the host waited, likewise.
struct WaitSpan {
  std::size_t event = 0;
  Seconds start{};
  Seconds end{};
};

struct Schedule {
  std::vector<KernelSpan> kernels;
  std::vector<WaitSpan> waits;
  Seconds step{};
  Seconds start{};  // from that of rank 0's step
};

// The usual step of each traced rank in detail, in the steady state.
[[nodiscard]] std::vector<Schedule> schedules(const Trace& trace, std::span<const OperatorCost> costs,
                                              const HostModel& host);

// One timing for each of the trace's steps, once they follow one another in a steady state.
// `costs` is indexed like Trace::operators.
[[nodiscard]] std::vector<StepTiming> simulate(const Trace& trace, std::span<const OperatorCost> costs,
                                               const HostModel& host);

}  // namespace steptime
