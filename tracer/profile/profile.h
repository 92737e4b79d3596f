// A PyTorch profiler file as a measurement and a trace. docs/profiles.md says what is read and what is guessed.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "steptime/trace.h"

namespace steptime {

using MeasuredTime = std::chrono::duration<double>;

// Why some GPU time cannot be priced from shapes.
enum class Unpriced : std::uint8_t {
  collective,
  compiled_kernel,
  cuda_graph,
  unknown_operator,  // it has no work rule
  unknown_shapes,
  no_operator,  // launched outside any operator
};

[[nodiscard]] std::string_view name_of(Unpriced reason);

// One distinct operator, summed over a step.
struct ProfiledOperator {
  std::string name;  // as in the file
  std::int64_t calls = 0;
  MeasuredTime time{};  // of its kernels; in a file with no GPU activity, of the calls themselves
  std::optional<Unpriced> unpriced;
};

struct ProfiledStep {
  MeasuredTime time{};  // how far it moved on the later of the host and the GPU
  MeasuredTime gpu_busy{};
};

struct Profile {
  GpuIdentity gpu;  // as the file gives it, with no id; the name is empty where it gives none
  bool has_gpu_activity = false;
  bool has_shapes = false;

  std::vector<ProfiledStep> steps;
  MeasuredTime step{};  // the medians of `steps`
  MeasuredTime gpu_busy{};
  std::optional<std::int64_t> peak_allocated_bytes;  // with profile_memory=True
  std::optional<std::int64_t> peak_reserved_bytes;

  // The step of median GPU time. Without shapes it has no steps, but its assumptions still apply.
  Trace trace;
  // Of that step, one for each of trace.operators, and between them all of its GPU time. An unpriced operator has no
  // arguments in the trace, and a collective is not launched there.
  std::vector<ProfiledOperator> operators;
};

// Whether a file, gzipped or not, begins like a profiler file. False too where it cannot be read.
[[nodiscard]] bool is_profile(const std::filesystem::path& path);

// Reads a stream, in memory that grows with one step and not with the file. Throws InputError.
// To price the trace, use load_profile in estimator/run/profile_pricing.h.
[[nodiscard]] Profile read_profile(const std::filesystem::path& path);

}  // namespace steptime
