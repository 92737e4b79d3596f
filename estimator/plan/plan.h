// Estimates over GPUs and a script's flags, ranked by throughput and by cost. See docs/planning.md.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "steptime/report.h"

namespace steptime {

// A flag and the values to try. With no values, it is a switch: left out, then given.
struct Axis {
  std::string flag;
  std::vector<std::string> values;
  bool joined = false;  // passed as one word, "--flag=value"
};

// "--batch-size=8,16", "--batch-size==8,16", "optim.lr=1,2" or "--checkpointing". Throws InputError.
[[nodiscard]] Axis parse_axis(std::string_view text);

// For a language model by name.
struct LayoutSearch {
  std::int64_t global_batch = 0;            // 0 for no search
  std::vector<std::int64_t> batch_sizes{};  // empty for powers of two
  bool always_checkpoints = false;
};

struct PlanRequest {
  std::string source;
  std::vector<Device> devices;
  std::vector<Axis> axes;
  std::string maximised_flag;  // searched for its largest value that fits; empty for none
  Prices prices;
  std::optional<Job> job;
  double tokens_per_sample = 0;  // 0: as the trace says
  EstimateOptions options;
  std::vector<int> gpu_counts{};  // to try each of; empty for the source's own
  LayoutSearch layouts{};

  // Throws InputError.
  void check() const;
};

struct Combination {
  GpuIdentity gpu;
  std::vector<std::string> values;  // one for each of Plan::flags; a switch's is "off" or "on"
  std::vector<std::string> arguments;
  std::optional<Result> result;
  std::string error;  // why there is no result

  // These are absent where they cannot be known, and all but the first two where it does not fit.
  std::optional<double> tokens;  // in a step
  std::optional<double> price;
  std::optional<double> hours;  // for the job
  std::optional<double> cost;
  std::optional<double> cost_per_million_samples;
  std::optional<int> throughput_rank;  // from 1
  std::optional<int> cost_rank;
  bool largest_batch = false;  // of those that fit on its GPU, with the other flags as they are
  int gpus = 0;                // as asked for; 0 for the source's own
  // In a search of layouts: why another is better on its GPU, and how each trainer is told to run it.
  std::string loses_by{};
  std::map<std::string, std::string> trainer_flags{};

  [[nodiscard]] bool may_fit() const { return result && (result->memory.fits || !result->memory.known); }
};

struct Plan {
  std::string source;
  std::vector<std::string> flags;
  std::optional<std::size_t> batch_flag;  // index into flags
  std::optional<Job> job;
  std::vector<Combination> combinations;
  std::vector<std::string> notes;
  bool counts_gpus = false;  // it was asked for more than one
};

struct Traced {
  const Trace* trace = nullptr;  // must last until the next call
  std::string error;             // where there is none
};

// Traces the script with these further arguments, on this many GPUs. That is 0 where the request names no count.
using TraceSource = std::function<Traced(const std::vector<std::string>& arguments, const GpuIdentity& gpu, int gpus)>;
using PlanProgress = std::function<void(std::size_t done, std::size_t total)>;

// Adds each combination as it is finished, so that an exception from `source` loses none of them.
void sweep(Plan& plan, const PlanRequest& request, const TraceSource& source, const PlanProgress& progress = {});

// Works out hours, costs and ranks, and sorts: the fastest first, then those that do not fit, then the failures.
void rank(Plan& plan, const PlanRequest& request);

[[nodiscard]] std::string plan_to_text(const Plan& plan);
[[nodiscard]] std::string plan_to_json(const Plan& plan);
[[nodiscard]] std::string plan_to_csv(const Plan& plan);

}  // namespace steptime
