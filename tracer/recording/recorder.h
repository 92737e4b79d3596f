// The log of a run on the virtual GPU, and the trace that is cut from it. Free of LibTorch; not thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "steptime/trace.h"
#include "tracer/recording/watch.h"

namespace steptime {

// Where in the user's program an operator was called.
struct CallContext {
  int stream = 0;
  bool in_backward = false;
  std::optional<std::uint64_t> autograd_node;  // the sequence number of the node being differentiated
  bool updates_in_place = false;               // in place with autograd off, as a hand-written optimizer is
};

// A point in the log where a pass, an update or a marked step ended.
struct LogBoundary {
  StepRule rule = StepRule::marker;
  std::size_t position = 0;
};

struct BlockLabel {
  Role role = Role::other;
  int module = Allocate::no_module;
};

// What a program that steptime itself wrote knows of its step.
struct DeclaredStep {
  std::string layout;
  int replicas = 0;
  std::int64_t samples = 0;  // on one replica; 0 where the model's inputs must tell
  std::int64_t tokens = 0;   // likewise
  std::map<std::string, std::int64_t> model{};
};

class Recorder {
 public:
  explicit Recorder(GpuIdentity gpu);

  [[nodiscard]] const GpuIdentity& gpu() const { return header_.gpu; }

  [[nodiscard]] World world() const { return header_.world; }
  void set_world(World world) { header_.world = world; }
  // Says that this rank exchanges messages with another that is traced. All must then settle on the same steps.
  void note_traced_peer();
  [[nodiscard]] bool has_traced_peers() const { return has_traced_peers_; }
  void declare_step(DeclaredStep step) { declared_ = std::move(step); }
  // Says that what was logged from `position` until now happens this many more times, with no change in memory.
  void repeat(std::size_t position, int times) { repeats_.push_back({position, log_.size(), times}); }
  void note_compiled_code(bool runs) { header_.compiled = runs; }
  // What the compiler itself runs is no part of any step. Memory is still counted.
  void set_compiling(bool compiling);

  // The launches between these two count as one CUDA graph's.
  void enter_graph() { graph_part_ = GraphPart::first; }
  void leave_graph() { graph_part_ = GraphPart::none; }
  // Likewise for a graph to replay later. What came before its capture was warm-up.
  struct Captured {
    int graph = 0;
    std::int64_t scratch_bytes = 0;  // freed again by its end, but needed at each replay
  };
  void begin_capture();
  Captured end_capture();
  [[nodiscard]] bool capturing() const { return capture_.has_value(); }
  void replay(int graph, const CallContext& context);

  // Registers a distinct call. The result names it in launch().
  [[nodiscard]] int add_operator(Operator op);
  void launch(int op, const CallContext& context);
  void count_host_calls(int calls) { host_calls_ += calls; }
  void sync(const SyncSite& site, const CallContext& context, int stream, int event = HostSync::no_event);
  void record_event(int event, int stream) { log_.emplace_back(EventRecord{.event = event, .stream = stream}); }
  void wait_event(int event, int stream) { log_.emplace_back(EventWait{.event = event, .stream = stream}); }

  // Says that the last launch was a copy to the GPU, from this line.
  void note_upload(const std::string& location);
  // Gives the sync another cause, if the last thing logged was an upload and its sync.
  void rename_upload_sync(std::string cause);
  // Says that attention ran unfused from `position` in the log until now, and made these autograd nodes.
  void note_math_attention(const LaunchSite& site, std::size_t position, std::uint64_t first_node,
                           std::uint64_t next_node);
  // `samples` is 0 where unknown.
  void note_batch(const DataLoading& loader, std::int64_t samples = 0, bool begins_epoch = false);
  [[nodiscard]] std::size_t position() const { return log_.size(); }

  void mark_token(int token);
  [[nodiscard]] std::size_t launches() const { return progress_.launches; }

  [[nodiscard]] std::int64_t allocate(std::int64_t bytes, int stream);
  void free(std::int64_t block, std::int64_t bytes);
  void empty_cache() { log_.emplace_back(Free{}); }
  // What a block holds is otherwise judged by when it lives.
  void label(std::int64_t block, BlockLabel label) { labels_[block] = label; }
  void add_allocator_settings(std::string_view settings);
  [[nodiscard]] std::int64_t allocated_bytes() const { return progress_.resident_bytes; }
  [[nodiscard]] std::int64_t peak_bytes() const { return resettable_peak_; }
  [[nodiscard]] bool gpu_used() const { return next_block_ > 0; }
  void reset_peak() { resettable_peak_ = allocated_bytes(); }

  // Module 0 is the code outside any module.
  [[nodiscard]] int add_module(std::string name);
  [[nodiscard]] int child_module(const std::string& name);  // of the current one; added if new
  void rename_module(int module, std::string name) { header_.modules.at(module) = std::move(name); }
  // `next_node` is the sequence number that autograd will give next: it ties backward to modules.
  // `samples` is the batch size of a top-level call, 0 if unknown, or `recomputed` during backward.
  static constexpr std::int64_t recomputed = -1;
  void enter_module(int module, std::uint64_t next_node, std::int64_t samples);
  // Says what the latest top-level call turned out to work on.
  void describe_input(std::int64_t samples, std::string shape, bool with_gradients, std::int64_t tokens = 0);
  void leave_module(std::uint64_t next_node);
  [[nodiscard]] bool in_module() const { return !module_stack_.empty(); }

  int add_attention_call(const AttentionCall& call);
  void read_gpu_property(const std::string& name) { header_.gpu_properties_read.insert(name); }
  void assume(const Assumption& assumption);

  [[nodiscard]] Watch& watch() { return watch_; }
  void begin_optimizer(std::optional<LaunchSite> site = std::nullopt);
  [[nodiscard]] bool in_optimizer() const { return optimizer_start_.has_value(); }
  Directive boundary(StepRule rule, std::uint64_t key);

  // Starts looking for steps anew. What came before is their set-up, unless a trace was made of it.
  void restart();
  // For a run that is measured: its trace is to hold its last steps as they came, whatever the earlier ones did.
  void keep_last_steps() { keeps_last_steps_ = true; }
  // Throws InputError where the run had no step.
  [[nodiscard]] Trace finish(std::string source, std::string torch_version);

 private:
  struct TopLevelCall {
    Progress progress;
    int module;
    std::int64_t samples;
    bool follows_backward;
    bool with_gradients = true;
    std::string input_shape{};
    std::int64_t tokens = 0;
  };

  struct Batch {
    std::size_t position;
    int loader;
    std::int64_t samples;
    bool begins_epoch;
  };

  struct OperatorDigest {
    std::uint64_t shapes;
    double bytes;
  };

  struct Repeat {
    std::size_t begin;
    std::size_t end;
    int times;
  };

  struct Capture {
    std::size_t position = 0;
    std::int64_t peak_bytes = 0;
  };
  struct Graph {
    std::vector<Event> events;
    std::vector<TopLevelCall> calls;
  };

  void log_launch(Launch launch);
  [[nodiscard]] Progress now() const;
  [[nodiscard]] int module_of(const CallContext& context);
  [[nodiscard]] Phase phase_of(const CallContext& context);
  [[nodiscard]] int site_of(const CallContext& context) const;
  void relabel(std::size_t from, Phase phase);
  void set_site(std::size_t from, int site);
  [[nodiscard]] std::vector<DataLoading> loaders_between(std::size_t begin, std::size_t end, std::size_t steps) const;
  void note_current_module(std::uint64_t next_node);
  [[nodiscard]] std::span<const TopLevelCall> calls_between(std::size_t begin, std::size_t end) const;
  [[nodiscard]] std::int64_t consumed_between(std::size_t begin, std::size_t end, bool accumulates,
                                              std::int64_t TopLevelCall::* amount = &TopLevelCall::samples) const;
  [[nodiscard]] std::int64_t loaded_samples(std::span<const Progress> edges, bool accumulates) const;
  [[nodiscard]] bool validates_between(std::size_t begin, std::size_t end) const;
  [[nodiscard]] FirstExchanges first_exchanges(const FoundSteps& found, std::size_t begin, std::size_t end) const;
  void add_repeats(Step& step, std::size_t begin, std::size_t end) const;
  [[nodiscard]] std::size_t short_batches() const;
  [[nodiscard]] std::string input_between(std::size_t begin, std::size_t end) const;
  [[nodiscard]] std::vector<Assumption> assumptions_before(std::size_t position) const;

  Trace header_;                         // its tables cover the whole run
  std::vector<std::size_t> assumed_at_;  // for each of its assumptions, a position in the log
  std::vector<OperatorDigest> digests_;
  std::deque<Event> log_;
  Progress start_;
  Progress progress_;
  Watch watch_;
  int host_calls_ = 0;
  bool compiling_ = false;
  bool keeps_last_steps_ = false;
  bool has_traced_peers_ = false;
  DeclaredStep declared_;
  std::vector<Repeat> repeats_;
  bool has_compiled_code_ = false;  // from before the last restart

  GraphPart graph_part_ = GraphPart::none;  // of the next launch
  int last_stream_ = 0;
  std::optional<Capture> capture_;
  std::vector<Graph> graphs_;

  std::int64_t next_block_ = 0;
  std::int64_t resettable_peak_ = 0;
  std::unordered_map<std::int64_t, BlockLabel> labels_;
  std::vector<LogBoundary> boundaries_;
  bool traced_ = false;  // since the last restart

  std::map<std::uint64_t, int> site_from_node_;
  std::optional<LaunchSite> optimizer_site_;
  std::vector<Batch> batches_;

  std::vector<int> module_stack_;
  std::map<std::uint64_t, int> module_from_node_;
  int backward_module_ = 0;
  std::vector<TopLevelCall> top_level_calls_;
  std::optional<std::size_t> backward_end_;  // unset again when a forward pass begins
  std::optional<std::size_t> optimizer_start_;
};

}  // namespace steptime
