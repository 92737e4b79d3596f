// What a command is asked about: a script, a model by name, a saved trace or a profiler file.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "steptime/device.h"
#include "steptime/trace.h"
#include "tools/cli/command.h"
#include "tools/cli/script_runner.h"

namespace steptime {

// The options of every command that may run a script.
class ScriptOptions {
 public:
  // --gpus, --timeout, --watch, --assume, the options of models by name, and the words after --.
  void add_to(Syntax& syntax);
  // --look-ahead, --compile, --compile-mode and --gpus-per-node, for commands that trace on the virtual GPU.
  void add_tracing_to(Syntax& syntax);
  // --interconnect and --network-gbps, for commands that price.
  void add_links_to(Syntax& syntax);

  // These throw InputError where the options are wrong, or are not for this input.
  [[nodiscard]] Script script_at(const std::string& path) const;
  // One script for each count in --gpus, which may be a list here.
  [[nodiscard]] std::vector<Script> scripts_at(const std::string& path) const;
  [[nodiscard]] const Cluster& cluster() const { return cluster_; }

 private:
  Script script_;
  std::vector<std::string> model_options_;
  std::string gpu_counts_;
  Cluster cluster_;
};

// Or a model's name. Throws InputError for a file that is plainly neither a script nor JSON.
[[nodiscard]] bool looks_like_script(const std::string& path);

class Input {
 public:
  // Reads a file at once; a script runs when its trace is asked for. Throws InputError.
  explicit Input(Script script);

  [[nodiscard]] const Script& script() const { return script_; }
  [[nodiscard]] bool is_script() const { return is_script_; }  // or a model by name

  [[nodiscard]] const Profile* profile() const { return profile_ ? &*profile_ : nullptr; }
  [[nodiscard]] bool can_be_priced() const { return !profile_ || !profile_->trace.steps.empty(); }  // it needs shapes

  // The trace that serves for every GPU: a file's, or the one given to use_trace(). Else null.
  [[nodiscard]] const Trace* fixed_trace() const;
  void use_trace(Trace trace) { fixed_ = std::move(trace); }

  // The GPUs in this comma-separated list; where it is empty, a file's own GPU. Throws InputError.
  [[nodiscard]] std::vector<Device> devices(const std::string& names) const;

  // A script runs again only for a GPU on which it might behave differently. The result lasts as long as this object.
  // Throws ScriptFailed, Interrupted or InputError.
  [[nodiscard]] const Trace& trace_for(const GpuIdentity& device);

 private:
  Script script_;
  bool is_script_;
  std::optional<Profile> profile_;
  std::optional<Trace> fixed_;
  std::deque<Trace> traces_;
};

}  // namespace steptime
