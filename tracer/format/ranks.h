// The ranks and devices within one trace.
#pragma once

#include <string>
#include <vector>

#include "steptime/trace.h"

namespace steptime {

// In a recorder's log, the streams of device n are numbered from n times this, its default one first.
constexpr int streams_per_device = 1 << 24;

// A larger message does not fit NCCL's buffers, so its sender waits for the receiver.
constexpr double most_buffered_bytes = 1 << 20;

// Tells apart groups of two ranks or more.
[[nodiscard]] std::string group_name(std::span<const std::int64_t> ranks);

// Names the ranks that meet in this operator, and the direction of a message. Empty where none do.
[[nodiscard]] std::string channel_of(const Operator& op);

// Merges the trace of another rank, which must come after those already there.
void add_rank(Trace& whole, int rank, Trace part);

// Rank 0's first, then the others'.
[[nodiscard]] std::vector<const std::vector<Step>*> steps_by_rank(const Trace& trace);

struct WeightedStep {
  const Step* step = nullptr;
  double weight = 0;
};

// The steps of all ranks. Each rank's weights add up as rank 0's do.
[[nodiscard]] std::vector<WeightedStep> pooled_steps(const Trace& trace);
// What a sum over those is divided by, to give the mean for one step of one GPU.
[[nodiscard]] double pooled_weight(const Trace& trace);

// In order. Empty where each process has one.
[[nodiscard]] std::vector<int> devices_in(const Trace& trace);

[[nodiscard]] inline int device_of(const Trace& trace, int stream) {
  return stream < std::ssize(trace.stream_devices) ? trace.stream_devices[stream] : 0;
}

// One of the GPUs that a trace knows: a rank's, or a device of the one process.
struct TracedGpu {
  int number = 0;
  Trace trace;  // as if it were the only one; its tables are the whole trace's
};

// Empty where the trace knows only one.
[[nodiscard]] std::vector<TracedGpu> gpus_apart(const Trace& trace);

}  // namespace steptime
