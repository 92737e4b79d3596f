// Turns operator costs into a step time, by simulating the host and the GPU side by side.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "steptime/cost.h"
#include "steptime/trace.h"

namespace steptime {

// Public profiler files show 11 to 19 microseconds for an operator with one kernel, 1 to 3 for a view and
// about 1 between two kernels. The profiler adds about half to the host's figures, which is taken off here.
struct HostModel {
  Seconds call = Microseconds{1.5};    // any call into PyTorch
  Seconds launch = Microseconds{8.0};  // more, for an operator that launches: allocation, autograd, its first kernel
  Seconds further_launch = Microseconds{4.0};
  Seconds kernel_gap = Microseconds{1.0};
  Seconds wake_up = Microseconds{5.0};  // assumed: from the GPU's finishing to a waiting host's resuming
  std::size_t queue_depth = 1024;       // assumed: launches in flight before the driver makes the host wait
  bool blocking_launches = false;       // as under CUDA_LAUNCH_BLOCKING=1
  bool runs_kernels = false;            // the device is the CPU itself, so nothing overlaps
  // A CUDA graph of 95 kernels took 185 microseconds to launch under the profiler, which adds to each node. A third of
  // that is assumed, and a fixed part.
  Seconds graph_launch = Microseconds{15.0};
  Seconds graph_node = Microseconds{0.5};
};

// Totals over the calls of generate() in a step.
struct GenerationTiming {
  int calls = 0;
  int later_tokens = 0;  // after each call's first
  Seconds prefill{};     // to the first token
  Seconds decode{};
};

struct StepTiming {
  Seconds step{};
  Seconds gpu_busy{};
  Seconds host{};
  std::array<Seconds, 3> phases{};  // by Phase; they add up to the step
  int host_syncs = 0;
  GenerationTiming generation;
  std::vector<Seconds> waits;  // by Trace::sync_sites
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
};

// The trace's usual step in detail, in the steady state.
[[nodiscard]] Schedule schedule(const Trace& trace, std::span<const OperatorCost> costs, const HostModel& host);

// One timing for each of the trace's steps, once they follow one another in a steady state.
// `costs` is indexed like Trace::operators.
[[nodiscard]] std::vector<StepTiming> simulate(const Trace& trace, std::span<const OperatorCost> costs,
                                               const HostModel& host);

}  // namespace steptime
