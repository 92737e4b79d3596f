#include "tools/cli/script_options.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "costmodel/links/collectives.h"
#include "estimator/plan/model_options.h"
#include "steptime/files.h"
#include "steptime/report.h"
#include "tracer/format/text.h"

namespace steptime {
namespace {

// These are handed to the script that stands behind a model's name.
void add_model_options(Syntax& syntax, std::vector<std::string>& forwarded) {
  const std::string group = "For hf:, timm: and torchvision: models";
  for (const ModelOption& option : model_options()) {
    Option added{.names = std::string(option.names), .help = option.help(), .group = group};
    const std::string name = option.name();
    if (option.kind == ModelOption::Kind::flag) {
      added.target = Option::OnFlag([&forwarded, name] { forwarded.push_back(name); });
    } else {
      added.target =
          Option::OnValue([&forwarded, name](const std::string& value) { forwarded.push_back(name + '=' + value); });
    }
    syntax.add(std::move(added));
  }
}

std::vector<int> counts_in(const std::string& list) {
  std::vector<int> counts;
  for (const std::string_view word : split(list, ',')) {
    const auto count = number_in<int>(trimmed(word));
    if (!count) throw InputError(fmt::format("--gpus takes a number of GPUs, not '{}'; --gpu names their kind", list));
    if (std::ranges::count(counts, *count) == 0) counts.push_back(*count);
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
  syntax.add({"--keep", &script_.permissions.kept, "A folder in which the script's changes last; elsewhere none do"});
  syntax.add({"--allow-network", &script_.permissions.allows_network, "Let the script send as well as download"});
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
    const double seconds = number_in<double>(text).value_or(-1);
    if (!(seconds >= 0 && seconds < 1e9))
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
  syntax.add(
      {"--network", &cluster_.network, "infiniband, roce, efa or slingshot, between nodes (default infiniband)"});
  syntax.add({"--power-limit", &cluster_.power_limit_watts, "Watts that each GPU is held to, if fewer than its own"});
  syntax.add(
      {"--host-speed", &cluster_.host_speed, "One core's speed against a typical server's; a new desktop has about 2"});
  const Option::OnValue read_logs = [this](const std::string& paths) {
    for (const std::string_view path : split(paths, ',')) {
      std::ranges::move(link_timings_in(read_text(path), path), std::back_inserter(cluster_.timings));
      logs_.emplace_back(path);
    }
  };
  syntax.add({"--nccl-log", read_logs, "What nccl-tests printed on your cluster; several files go between commas"});
}

std::vector<std::string> ScriptOptions::inputs_with(std::vector<std::string> others) const {
  others.insert(others.end(), logs_.begin(), logs_.end());
  return others;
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
  script.path = located(path);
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

}  // namespace steptime
