#include "tracer/recording/recorder.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "tracer/recording/log.h"

namespace steptime {
namespace {

// Scalars are left out: a learning rate changes each step, and the work does not.
std::uint64_t shape_hash(const Operator& op) {
  std::string key = op.name;
  const auto add = [&](const TensorMeta& tensor) {
    key += name_of(tensor.dtype);
    for (const std::int64_t size : tensor.sizes) key += ',' + std::to_string(size);
  };
  for (const TensorMeta* input : op.inputs()) add(*input);
  for (const TensorMeta& output : op.outputs) add(output);
  if (op.find("query_lengths") != nullptr) {  // of packed sequences
    for (const std::int64_t length : op.integers("query_lengths")) key += ',' + std::to_string(length);
  }
  return std::hash<std::string>{}(key);
}

double bytes_touched(const Operator& op) {
  double written = 0;
  for (const TensorMeta& output : op.outputs) written += output.bytes();
  double read = 0;
  for (const TensorMeta* input : op.inputs()) read += input->bytes();
  return read + written;
}

template <class T>
int index_in(std::vector<T>& items, const T& item) {
  const auto index = std::ranges::find(items, item) - items.begin();
  if (index == std::ssize(items)) items.push_back(item);
  return static_cast<int>(index);
}

}  // namespace

Recorder::Recorder(GpuIdentity gpu) {
  header_.gpu = std::move(gpu);
  header_.modules.emplace_back();
}

void Recorder::set_compiling(bool compiling) {
  compiling_ = compiling;
  watch_.beat();
}

void Recorder::note_traced_peer() {
  has_traced_peers_ = true;
  watch_.keep_in_step_with_peers();
}

int Recorder::add_operator(Operator op) {
  if (!compiling_) watch_.count(effort_of_new_operator);
  digests_.push_back({.shapes = shape_hash(op), .bytes = bytes_touched(op)});
  header_.operators.push_back(std::move(op));
  return static_cast<int>(header_.operators.size()) - 1;
}

void Recorder::launch(int op, const CallContext& context) {
  if (compiling_) return;
  log_launch({.op = op,
              .module = module_of(context),
              .phase = phase_of(context),
              .stream = context.stream,
              .site = site_of(context)});
}

void Recorder::log_launch(Launch launch) {
  launch.host_calls = std::exchange(host_calls_, 0);
  launch.graph = graph_part_;
  if (graph_part_ != GraphPart::none) {
    launch.host_calls = graph_part_ == GraphPart::first ? launch.host_calls : 0;
    graph_part_ = GraphPart::later;
  }
  log_.emplace_back(launch);
  watch_.count(effort_of_launch);
  progress_.shapes += digests_.at(launch.op).shapes + static_cast<std::uint64_t>(launch.graph);
  progress_.work += digests_.at(launch.op).bytes;
  if (header_.operators[launch.op].runs_on_host()) return;
  last_stream_ = launch.stream;
  ++progress_.launches;
}

void Recorder::sync(const SyncSite& site, const CallContext& context, int stream, int event) {
  if (compiling_) return;
  if (capture_) {
    assume({.kind = "graph",
            .message = "The host waits for the GPU during the capture of a CUDA graph, which a real GPU refuses.",
            .location = site.location,
            .warning = true});
  }
  log_.emplace_back(HostSync{
      .site = index_in(header_.sync_sites, site), .phase = phase_of(context), .stream = stream, .event = event});
  progress_.shapes += std::hash<std::string>{}(site.cause);
}

void Recorder::note_upload(const std::string& location) {
  if (compiling_) return;
  auto* launch = std::get_if<Launch>(&log_.back());
  if (launch == nullptr) return;
  launch->site = index_in(header_.launch_sites, {.kind = LaunchSite::Kind::upload, .location = location});
  watch_.count(static_cast<Effort>(header_.operators[launch->op].inputs().back()->bytes()) / uploaded_bytes_per_effort);
}

void Recorder::rename_upload_sync(std::string cause) {
  if (log_.size() < 2) return;
  auto* sync = std::get_if<HostSync>(&log_.back());
  const auto* launch = std::get_if<Launch>(&log_[log_.size() - 2]);
  if (sync == nullptr || launch == nullptr || launch->site == Launch::no_site) return;
  sync->site =
      index_in(header_.sync_sites, {.cause = std::move(cause), .location = header_.sync_sites[sync->site].location});
}

void Recorder::note_math_attention(const LaunchSite& site, std::size_t position, std::uint64_t first_node,
                                   std::uint64_t next_node) {
  const int index = index_in(header_.launch_sites, site);
  set_site(position, index);
  site_from_node_[first_node] = index;
  site_from_node_[next_node] = Launch::no_site;
}

int Recorder::site_of(const CallContext& context) const {
  if (!context.autograd_node || in_module()) return Launch::no_site;
  const auto after = site_from_node_.upper_bound(*context.autograd_node);
  return after == site_from_node_.begin() ? Launch::no_site : std::prev(after)->second;
}

void Recorder::set_site(std::size_t from, int site) {
  for (std::size_t i = from; i < log_.size(); ++i) {
    auto* launch = std::get_if<Launch>(&log_[i]);
    if (launch != nullptr && !header_.operators[launch->op].runs_on_host()) launch->site = site;
  }
}

void Recorder::note_batch(const DataLoading& loader, std::int64_t samples, bool begins_epoch) {
  auto& loaders = header_.data_loaders;
  const auto same = [&](const DataLoading& other) {
    return other.location == loader.location && other.workers == loader.workers;
  };
  const auto index = std::ranges::find_if(loaders, same) - loaders.begin();
  if (index == std::ssize(loaders)) loaders.emplace_back();
  loaders[index] = loader;
  batches_.push_back(
      {.position = log_.size(), .loader = static_cast<int>(index), .samples = samples, .begins_epoch = begins_epoch});
}

void Recorder::add_allocator_settings(std::string_view settings) {
  if (!header_.allocator_settings.empty()) header_.allocator_settings += ',';
  header_.allocator_settings += settings;
}

std::int64_t Recorder::allocate(std::int64_t bytes, int stream) {
  if (next_block_ == 0) {  // scripts often set the variable themselves, before they first use the GPU
    const char* settings = std::getenv("PYTORCH_CUDA_ALLOC_CONF");
    if (settings == nullptr) settings = std::getenv("PYTORCH_ALLOC_CONF");
    if (settings != nullptr) add_allocator_settings(settings);
  }
  log_.emplace_back(Allocate{
      .block = next_block_, .bytes = bytes, .stream = stream, .role = in_module() ? Role::activation : Role::other});
  progress_.resident_bytes += allocated_size(bytes);
  resettable_peak_ = std::max(resettable_peak_, allocated_bytes());
  header_.run_peak_bytes = std::max(header_.run_peak_bytes, allocated_bytes());
  if (capture_) capture_->peak_bytes = std::max(capture_->peak_bytes, allocated_bytes());
  return next_block_++;
}

void Recorder::free(std::int64_t block, std::int64_t bytes) {
  log_.emplace_back(Free{.block = block, .bytes = bytes});
  progress_.resident_bytes -= allocated_size(bytes);
}

int Recorder::add_module(std::string name) {
  header_.modules.push_back(std::move(name));
  return static_cast<int>(header_.modules.size()) - 1;
}

int Recorder::child_module(const std::string& name) {
  return index_in(header_.modules, in_module() ? header_.modules[module_stack_.back()] + '.' + name : name);
}

void Recorder::enter_module(int module, std::uint64_t next_node, std::int64_t samples) {
  if (!in_module() && samples != recomputed) {
    top_level_calls_.push_back(
        {.progress = now(), .module = module, .samples = samples, .follows_backward = backward_end_.has_value()});
    backward_end_.reset();
  }
  module_stack_.push_back(module);
  note_current_module(next_node);
}

void Recorder::describe_input(std::int64_t samples, std::string shape, bool with_gradients, std::int64_t tokens) {
  if (top_level_calls_.empty()) return;
  TopLevelCall& call = top_level_calls_.back();
  call.samples = samples;
  call.tokens = tokens;
  call.input_shape = std::move(shape);
  call.with_gradients = with_gradients;
}

void Recorder::mark_token(int token) {
  // Where the run has only this generation, its step begins here.
  if (token == 0) top_level_calls_.push_back({.progress = now(), .module = 0, .samples = 0, .follows_backward = false});
  log_.emplace_back(TokenMark{.token = token});
  watch_.beat();  // a long generation is no hang
}

void Recorder::leave_module(std::uint64_t next_node) {
  if (in_module()) module_stack_.pop_back();
  note_current_module(next_node);
}

void Recorder::note_current_module(std::uint64_t next_node) {
  module_from_node_.insert_or_assign(module_from_node_.end(), next_node, in_module() ? module_stack_.back() : 0);
}

int Recorder::module_of(const CallContext& context) {
  if (in_module()) return module_stack_.back();  // in backward too: a checkpoint is being recomputed
  if (!context.in_backward) return 0;
  // Gradient accumulation has no place in the forward pass, and stays with the node before it.
  if (context.autograd_node) {
    const auto after = module_from_node_.upper_bound(*context.autograd_node);
    backward_module_ = after == module_from_node_.begin() ? 0 : std::prev(after)->second;
  }
  return backward_module_;
}

Phase Recorder::phase_of(const CallContext& context) {
  if (context.in_backward) {
    backward_end_ = log_.size() + 1;
    return Phase::backward;
  }
  return context.updates_in_place && backward_end_ ? Phase::optimizer : Phase::forward;
}

void Recorder::relabel(std::size_t from, Phase phase) {
  for (std::size_t i = from; i < log_.size(); ++i) {
    std::visit(
        [phase](auto& event) {
          if constexpr (requires { event.phase; }) event.phase = phase;
        },
        log_[i]);
  }
}

int Recorder::add_attention_call(const AttentionCall& call) { return index_in(header_.attention_calls, call); }

void Recorder::assume(const Assumption& assumption) {
  if (!compiling_ || assumption.kind != "value") index_in(header_.assumptions, assumption);
  assumed_at_.resize(header_.assumptions.size(), log_.size());
}

Progress Recorder::now() const {
  Progress progress = progress_;
  progress.events = log_.size();
  return progress;
}

void Recorder::begin_optimizer(std::optional<LaunchSite> site) {
  optimizer_start_ = log_.size();
  optimizer_site_ = std::move(site);
}

Directive Recorder::boundary(StepRule rule, std::uint64_t key) {
  boundaries_.push_back({.rule = rule, .position = log_.size()});
  if (rule == StepRule::backward && backward_end_) {
    // DDP and FSDP finish their work in callbacks, which belong to no node.
    relabel(*backward_end_, Phase::backward);
    backward_end_ = log_.size();
  }
  if (rule >= StepRule::optimizer) {
    // A closure runs the forward and backward passes inside the optimizer's step.
    if (optimizer_site_ && optimizer_start_)
      set_site(std::max(*optimizer_start_, backward_end_.value_or(0)),
               index_in(header_.launch_sites, *optimizer_site_));
    // Unscaling and clipping come between backward and the optimizer, and count with the latter.
    relabel(backward_end_.value_or(optimizer_start_.value_or(log_.size())), Phase::optimizer);
    optimizer_start_.reset();
    if (rule == StepRule::marker) backward_end_.reset();
    if (backward_end_) backward_end_ = log_.size();
  }
  if (capture_) return Directive::go_on;
  // PyTorch has a capture's warm-up steps run on a side stream.
  if (rule != StepRule::marker && header_.world.gpus == 1 && last_stream_ != 0) watch_.expect_capture();
  // Such a step is long, and compiled code may take several to settle.
  if (declared_.samples > 0 && rule == StepRule::optimizer && !header_.compiled) watch_.expect_steady();
  return watch_.at_boundary(rule, key, now());
}

void Recorder::restart() {
  if (std::exchange(traced_, false)) {
    const std::vector<Allocate> live = net_effect(log_, 0, log_.size()).lasting;
    log_.assign(live.begin(), live.end());
    boundaries_.clear();
    header_.run_peak_bytes = allocated_bytes();
  }
  batches_.clear();
  repeats_.clear();
  site_from_node_.clear();
  progress_.launches = 0;
  progress_.work = 0;
  start_ = now();
  watch_.reset();
  top_level_calls_.clear();
  module_from_node_.clear();
  backward_end_.reset();
  optimizer_start_.reset();
  // Compiled code and captured graphs chose their attention once, and run it again.
  has_compiled_code_ = std::exchange(header_.compiled, false) || has_compiled_code_;
  if (!has_compiled_code_ && graphs_.empty()) header_.attention_calls.clear();
}

}  // namespace steptime
