#include <algorithm>
#include <iostream>

#include "estimator/run/compare.h"
#include "tools/cli/device_options.h"
#include "tools/cli/output.h"
#include "tools/cli/script_options.h"

namespace steptime {
namespace {

class Compare final : public Command {
 public:
  explicit Compare(CLI::App& app) : Command(app, "compare", "Hold every estimator against a measured step") {
    cli.add_option("inputs", paths_,
                   "Scripts or models by name, which are run; profiler files; or saved traces, which are replayed")
        ->required();
    add_device_option(cli, choice_.device);
    cli.add_option("--gpu", request_.gpu,
                   "The measured device's name or device file, where steptime's own choice will not do");
    cli.add_flag_callback(
        "--no-benchmark", [this] { request_.with_benchmark = false; }, "Compare the cost models alone");
    add_steps_option(cli, request_.measuring);
    add_json_option(cli, json_);
    pictures_.add_to(cli);
    cli.add_option("--save-trace", saved_trace_, "Write the trace with its measured time to this file, for tools/fit");
    add_profile_option(cli, request_.measuring);
    add_samples_option(cli, request_.options.samples_per_step);
    add_benchmark_options(cli, choice_);
    script_options_.add_to(*this);
  }

  void run() override {
    check_measuring(request_.measuring, request_.options.samples_per_step);
    std::vector<std::string> outputs = pictures_.paths(json_);
    outputs.insert(outputs.end(), {saved_trace_, request_.measuring.profile});
    check_outputs(outputs, paths_, request_.gpu);
    check_apart(outputs, choice_);
    if (paths_.size() > 1 && !(pictures_.html + pictures_.timeline + saved_trace_ + request_.measuring.profile).empty())
      throw InputError("--html, --timeline, --save-trace and --profile take one input at a time");
    if (!request_.gpu.empty() && find_devices(request_.gpu).size() > 1)
      throw InputError("a step is measured on one device; 'steptime estimate' prices it for others");
    std::vector<Input> inputs = open_inputs();
    if (inputs[0].profile() != nullptr && !request_.measuring.profile.empty())
      throw InputError("--profile saves a step that is run, and the input is a profiler file already");
    const auto has_several_gpus = [](const Input& input) {
      return (input.fixed_trace() != nullptr ? input.fixed_trace()->world : input.script().world.value_or(World()))
                 .gpus > 1;
    };
    if (launcher().processes > 1 || std::ranges::any_of(inputs, has_several_gpus))
      throw InputError("compare runs on one GPU; for several, hold 'measure' under torchrun against 'estimate --gpus'");
    choice_.machine.timeout_seconds = inputs[0].script().timeout_seconds;
    Estimators estimators(choice_);
    std::vector<Comparison> comparisons;
    for (Input& input : inputs) {
      if (inputs.size() > 1 && input.profile() == nullptr)
        std::cerr << "steptime: comparing " << printable(input.script().path) << '\n';
      comparisons.push_back(compare(input, estimators, request_));
    }
    if (comparisons.size() > 1) return emit(json_, summary_to_json(comparisons), summary_to_text(comparisons));
    const std::string json = comparison_to_json(comparisons[0]);
    emit(json_, json, comparison_to_text(comparisons[0]));
    pictures_.write(json, comparisons[0].steps);
    if (!saved_trace_.empty()) save_trace(measured_trace(comparisons[0]), saved_trace_);
  }

 private:
  // All of them, before any long run. Among several, the words after -- are for the scripts alone.
  [[nodiscard]] std::vector<Input> open_inputs() const {
    const bool has_script = std::ranges::any_of(paths_, looks_like_script, located);
    std::vector<Input> inputs;
    for (const std::string& path : paths_) {
      Script script = script_options_.script_at(path);
      script.watches_further = false;  // the estimates are to be of the steps that are measured
      script.look_ahead_seconds = 0;
      if (has_script && !looks_like_script(script.path)) script.arguments.clear();
      inputs.emplace_back(std::move(script));
    }
    return inputs;
  }

  std::vector<std::string> paths_;
  std::string json_;
  std::string saved_trace_;
  CompareRequest request_;
  DeviceChoice choice_;
  PictureOptions pictures_;
  ScriptOptions script_options_;
};

}  // namespace

std::unique_ptr<Command> compare_command(CLI::App& app) { return std::make_unique<Compare>(app); }

}  // namespace steptime
