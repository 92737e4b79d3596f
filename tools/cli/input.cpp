#include "tools/cli/input.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <iostream>

#include "estimator/estimators.h"
#include "steptime/files.h"
#include "steptime/profile_pricing.h"
#include "steptime/report.h"

namespace steptime {
namespace fs = std::filesystem;
namespace {

// These are handed to the script that stands behind a model's name.
void add_model_options(Syntax& syntax, std::vector<std::string>& forwarded) {
  const std::string group = "For hf:, timm: and torchvision: models";
  using Described = std::initializer_list<std::pair<std::string, std::string>>;
  const Described options{
      {"--batch-size,--batch", "Samples in a step (default 8)"},
      {"--size,--seq-len,--image-size", "Tokens, pixels on a side, or audio samples (default: the model's usual)"},
      {"--precision", "fp32, tf32, fp16, bf16, amp-fp16 or amp-bf16 (default amp-bf16)"},
      {"--optimizer", "adamw, adamw-fused, adam, sgd or none (default adamw)"},
      {"--mode", "train, infer or generate (default train)"},
      {"--parallel", "ddp or fsdp, on several GPUs (default ddp)"},
      {"--new-tokens", "Tokens to generate (default 32)"}};
  for (const auto& [names, help] : options) {
    const Option::OnValue forward = [&forwarded, name = names.substr(0, names.find(','))](const std::string& value) {
      forwarded.push_back(std::string(name).append("=").append(value));
    };
    syntax.add({.names = names, .target = forward, .help = help, .group = group});
  }
  const Described flags{{"--checkpointing", "Recompute activations in backward"},
                        {"--channels-last", "Keep images in NHWC order"}};
  for (const auto& flag : flags) {
    const Option::OnFlag forward = [&forwarded, name = flag.first] { forwarded.push_back(name); };
    syntax.add({.names = flag.first, .target = forward, .help = flag.second, .group = group});
  }
}

std::vector<int> counts_in(const std::string& list) {
  std::vector<int> counts;
  for (std::size_t start = 0; start <= list.size();) {
    const std::size_t end = std::min(list.find(',', start), list.size());
    const char* const first = list.data() + std::min(list.find_first_not_of(' ', start), end);
    int count = 0;
    if (const auto [last, error] = std::from_chars(first, list.data() + end, count);
        error != std::errc{} || last != list.data() + end) {
      throw InputError(fmt::format("--gpus takes a number of GPUs, not '{}'; --gpu names their kind", list));
    }
    if (std::ranges::count(counts, count) == 0) counts.push_back(count);
    start = end + 1;
  }
  return counts;
}

}  // namespace

void ScriptOptions::add_to(Syntax& syntax) {
  syntax.add({"--gpus", &gpu_counts_, "How many GPUs run the script, one process to each, as under torchrun"});
  syntax.add({.names = "--timeout",
              .target = &script_.timeout_seconds,
              .help = "Stop a script that ends no step for this many seconds; 0 never does",
              .shows_default = true});
  syntax.add({"--watch", &script_.least_steps, "Watch at least this many steps, for what comes late or seldom"});
  syntax.add({"--assume", &script_.assumed,
              "FILE:LINE=NUMBER: the value read there, or a data-dependent size as a share of its input's"});
  add_model_options(syntax, model_options_);
  syntax.script_arguments = &script_.arguments;
}

void ScriptOptions::add_tracing_to(Syntax& syntax) {
  const Option::OnFlag compile = [this] {
    if (script_.compile.empty()) script_.compile = "default";
  };
  const Option::OnValue compile_in_mode = [this](const std::string& mode) {
    constexpr std::array modes{"default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"};
    if (std::ranges::count(modes, mode) == 0)
      throw InputError(fmt::format("unknown --compile-mode '{}'; use {}", mode, fmt::join(modes, ", ")));
    script_.compile = mode;
  };
  const Option::OnValue look_ahead = [this](const std::string& text) {
    double seconds = -1;
    const char* const end = text.data() + text.size();
    if (std::from_chars(text.data(), end, seconds).ptr != end || !(seconds >= 0 && seconds < 1e9))
      throw InputError(fmt::format("--look-ahead takes a number of seconds, not '{}'", text));
    script_.look_ahead_seconds = seconds;
  };
  syntax.add({"--look-ahead", look_ahead, "Seconds in which to look through a DataLoader for its largest batch"});
  syntax.add({"--compile", compile, "What if the model went through torch.compile?"});
  syntax.add({"--compile-mode", compile_in_mode, "The same in a mode, such as reduce-overhead or max-autotune"});
  syntax.add(
      {"--gpus-per-node", &cluster_.gpus_per_node, "How many of the GPUs are in one machine (default: up to 8)"});
}

void ScriptOptions::add_links_to(Syntax& syntax) {
  syntax.add({"--interconnect", &cluster_.interconnect, "nvlink or pcie, within a node (default: the GPU's usual)"});
  syntax.add(
      {"--network-gbps", &cluster_.network_gbps, "Gigabits a second out of one node (default: the GPU's usual)"});
}

std::vector<Script> ScriptOptions::scripts_at(const std::string& path) const {
  cluster_.check();
  if (!(script_.timeout_seconds >= 0)) throw InputError("--timeout takes a number of seconds, or 0 for no limit");
  if (script_.least_steps < 0) throw InputError("--watch takes a number of steps");
  if (!model_options_.empty() && !is_model_name(path)) {
    throw InputError(model_options_[0] +
                     " is for hf:, timm: and torchvision: models. A script's own arguments go after --");
  }
  Script script = script_;
  script.path = path;
  script.arguments.insert(script.arguments.begin(), model_options_.begin(), model_options_.end());
  if (gpu_counts_.empty()) return {script};
  std::vector<Script> scripts;
  for (const int count : counts_in(gpu_counts_))
    scripts.emplace_back(script).world = world_of(count, cluster_.gpus_per_node);
  return scripts;
}

Script ScriptOptions::script_at(const std::string& path) const {
  std::vector<Script> scripts = scripts_at(path);
  if (scripts.size() > 1) throw InputError("--gpus takes one number here; 'steptime plan' compares several");
  return std::move(scripts[0]);
}

// By its ending where that tells; else by its first character, since no script begins with a brace.
bool looks_like_script(const std::string& path) {
  const fs::path ending = fs::path(path).extension();
  if (ending == ".py" || is_model_name(path)) return true;
  if (ending == ".json" || ending == ".gz" || !fs::is_regular_file(path)) return false;
  if (ending == ".ipynb")
    throw InputError(fmt::format("{} is a notebook; export it as a script, or use steptime.VirtualGpu in it", path));
  if (is_profile(path)) return false;
  const std::string text = read_text(path);
  const std::size_t first = text.find_first_not_of(" \t\r\n\xEF\xBB\xBF");
  if (text.find('\0') != std::string::npos) throw InputError(fmt::format("{}: neither a script nor a trace", path));
  return first != std::string::npos && text[first] != '{' && text[first] != '[';
}

Input::Input(Script script) : script_(std::move(script)), is_script_(looks_like_script(script_.path)) {
  if (is_script_) {
    if (!is_model_name(script_.path)) std::ignore = read_text(script_.path);  // a missing one is named at once
    return;
  }
  // A pipe can be read only once, so it is not looked into.
  if (fs::is_regular_file(script_.path) && is_profile(script_.path)) {
    profile_ = load_profile(script_.path).profile;
  } else {
    fixed_ = load_trace(script_.path);
  }
  if (!script_.arguments.empty())
    throw InputError(fmt::format("{} is no script, and takes no script arguments", script_.path));
  if (!script_.compile.empty())
    throw InputError(
        fmt::format("{} is no script, so it cannot be compiled; give --compile with the script", script_.path));
  if (const int traced = (profile_ ? profile_->trace : *fixed_).world.gpus;
      script_.world && script_.world->gpus != traced) {
    throw InputError(fmt::format("{} is of {} GPU{}; for {}, give --gpus with the script", script_.path, traced,
                                 traced == 1 ? "" : "s", script_.world->gpus));
  }
}

const Trace* Input::fixed_trace() const {
  if (profile_) return &profile_->trace;
  return fixed_ ? &*fixed_ : nullptr;
}

std::vector<Device> Input::devices(const std::string& names) const {
  return names.empty() ? own_devices(fixed_trace()) : find_devices(names);
}

const Trace& Input::trace_for(const GpuIdentity& device) {
  if (!can_be_priced()) {
    throw InputError(fmt::format("{} has no shapes to price; profile with record_shapes=True", script_.path));
  }
  if (const Trace* fixed = fixed_trace()) return *fixed;
  // The virtual device is always a GPU. The report of a CPU's device file warns of that.
  const GpuIdentity gpu = kind_of(device) == DeviceKind::cpu ? find_device("a100").identity : device;
  for (const Trace& trace : traces_) {
    if (reasons_to_retrace(trace, gpu).empty()) return trace;
  }
  if (!traces_.empty()) {
    std::cerr << fmt::format("steptime: tracing again for {}: {}\n", printable(gpu.id),
                             fmt::join(reasons_to_retrace(traces_.front(), gpu), "; "));
  }
  return traces_.emplace_back(trace_script(script_, gpu));
}

}  // namespace steptime
