// The ways to spread a language model's step over GPUs, and a quick figure for each. See docs/planning.md.
#pragma once

#include <string>
#include <vector>

#include "steptime/plan.h"

namespace steptime {

// Trace::model.
struct ModelSizes {
  std::int64_t layers = 0;
  std::int64_t width = 0;
  std::int64_t length = 0;
  std::int64_t most_tp = 1;
  std::int64_t experts = 0;
  double block_parameters = 0;
  double trained_in_block = 0;
  double expert_parameters = 0;  // of those in a block
  double outer_parameters = 0;
};

// Throws InputError where the trace is not of a language model by name.
[[nodiscard]] ModelSizes model_sizes(const Trace& trace);

struct Layout {
  int ddp = 1;
  int zero1 = 1;
  int fsdp = 1;
  int tp = 1;
  int pp = 1;
  int cp = 1;
  int ep = 1;
  std::int64_t batch = 1;
  std::int64_t passes = 1;
  bool checkpointing = false;

  [[nodiscard]] int replicas() const { return ddp * zero1 * fsdp; }
  [[nodiscard]] int shards() const { return zero1 * fsdp * cp; }
  [[nodiscard]] std::string degrees() const;  // as --parallel takes them
};

// Smaller micro-batches first.
[[nodiscard]] std::vector<Layout> valid_layouts(const ModelSizes& model, World world, const LayoutSearch& search);

[[nodiscard]] std::string torchtitan_flags(const Layout& layout, const ModelSizes& model);
[[nodiscard]] std::string megatron_flags(const Layout& layout, const ModelSizes& model);

// A probe is two blocks under zero1, for three passes. The middle pass exchanges no weights or gradients.
constexpr int probe_blocks = 2;
constexpr int probe_passes = 3;

// What a probe shows of all layouts with its tp, cp, ep and micro-batch.
class Probe {
 public:
  Probe(const Trace& trace, const Layout& layout, const Device& device, const EstimateOptions& options);

  // In closed form. It has the figures that a plan ranks by, and no breakdown.
  [[nodiscard]] Result screen(const Layout& layout) const;

 private:
  struct Times {
    Seconds forward{};
    Seconds backward{};
    Seconds links{};  // of those two
    Seconds host{};
    double flops = 0;
  };
  struct Sharding {
    Seconds gather{};
    Seconds reduce{};
    double sm_share = 0;
  };

  void read_times(const Trace& trace, const Pricing& pricing);
  void read_memory(const Trace& trace);
  [[nodiscard]] double outer_parameters(const Layout& layout, int stage) const;
  [[nodiscard]] Sharding sharding(const Layout& layout, double parameters, double trained, int ep = 1) const;
  [[nodiscard]] Seconds copying(double bytes) const;
  void add_time(Result& result, const Layout& layout) const;
  void add_memory(Result& result, const Layout& layout) const;

  Device device_;
  World world_;
  ModelSizes model_;
  Result result_;
  double block_parameters_ = 0;  // on one GPU, before sharding
  double held_parameters_ = 0;   // likewise, in the whole probe
  double shards_ = 1;
  Times block_;
  Times entry_;
  Times exit_;
  Seconds update_{};
  double weight_bytes_ = 2;    // of a parameter, as it is gathered
  double gradient_bytes_ = 4;  // and as it is reduced
  double lasting_bytes_ = 0;   // between steps
  double whole_bytes_ = 0;     // further, between passes
  double block_activations_ = 0;
  double exit_bytes_ = 0;  // further, at the peak
};

constexpr std::array layout_flags{"--parallel", "--batch-size", "--micro-batches", "--checkpointing"};

// Adds a combination for each layout and device, which begins as `setting` does.
void search_layouts(Plan& plan, const Combination& setting, const PlanRequest& request, const TraceSource& source,
                    const PlanProgress& progress);

// Traces the combination's arguments, and estimates it.
[[nodiscard]] Combination try_on(const Device& device, Combination combination, const PlanRequest& request,
                                 const TraceSource& source);

}  // namespace steptime
