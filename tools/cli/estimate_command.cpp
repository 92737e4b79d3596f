#include <iostream>

#include "estimator/compare/comparison.h"
#include "tools/cli/device_options.h"
#include "tools/cli/input.h"
#include "tools/cli/output.h"
#include "tools/cli/picture_options.h"

namespace steptime {
namespace {

class Estimate final : public Command {
 public:
  Syntax syntax() override {
    Syntax syntax{"estimate", "Estimate the step of a script, a saved trace or a profiler file"};
    syntax.add(
        {.names = "input",
         .target = &path_,
         .help = "A Python script, a saved trace, a profiler file, hf:NAME_OR_CONFIG, timm:NAME or torchvision:NAME",
         .required = true});
    syntax.add({.names = "--gpu",
                .target = &gpus_,
                .help = "GPU names or device files, separated by commas",
                .joins_repeats = true});
    syntax.add(
        {"--estimator", &options_.estimator, "calibrated (the default), roofline, or benchmark on a real device"});
    syntax.add(json_option(json_));
    pictures_.add_to(syntax);
    syntax.add({"--blocking-launches", &options_.blocking_launches, "What if the host waited for every kernel?"});
    syntax.add(samples_option(options_.samples_per_step));
    syntax.add({"--no-advice", Option::OnFlag([this] { options_.advice = false; }), "Leave out the advice"});
    syntax.add(device_option(choice_.device));
    add_benchmark_options(syntax, choice_);
    script_options_.add_to(syntax);
    script_options_.add_tracing_to(syntax);
    script_options_.add_links_to(syntax);
    return syntax;
  }

  void run() override {
    choice_.cluster = script_options_.cluster();
    check_options(options_, choice_);
    std::vector<std::string> outputs = pictures_.paths();
    outputs.push_back(json_);
    check_outputs(outputs, {path_}, gpus_);
    check_apart(outputs, choice_);
    Input input(script_options_.script_at(path_));
    choice_.machine.timeout_seconds = input.script().timeout_seconds;
    Estimators estimators(choice_);
    Comparison outcome;
    if (input.profile() != nullptr) outcome.measured = measurement_of(*input.profile());
    if (!input.can_be_priced()) return write(comparison_to_json(outcome), comparison_to_text(outcome));

    Report& report = outcome.report;
    if (input.is_script() && estimators.kind() == DeviceKind::cpu) {
      if (!gpus_.empty()) std::ignore = estimators.devices(gpus_, nullptr, options_.estimator);  // fails early
      input.use_trace(trace_on_cpu(input.script(), estimators.machine().setup(DeviceKind::cpu).hardware));
    }
    for (const Device& device : estimators.devices(gpus_, input.fixed_trace(), options_.estimator)) {
      const Trace& trace = input.trace_for(device.identity);
      const auto pricing = estimators.add(report, trace, device, options_);
      if (!pricing) continue;
      pictures_.add(trace, device, *pricing);
      if (input.script().compile.empty()) continue;
      Report uncompiled;
      if (estimators.add(uncompiled, trace.compiled ? eager(input).trace_for(device.identity) : trace, device,
                         options_))
        add_eager_step(report.results.back(), uncompiled.results[0]);
    }
    require_a_result(report);
    if (input.profile() != nullptr) {
      write(comparison_to_json(outcome), measured_line(outcome.measured) + report_to_text(report));
    } else {
      write(report_to_json(report), report_to_text(report));
    }
    if (json_ != "-") return;
    for (const Refusal& refusal : report.refused) std::cerr << "steptime: " << printable(refusal.reason) << '\n';
  }

 private:
  Input& eager(const Input& compiled) {
    if (eager_) return *eager_;
    Script script = compiled.script();
    script.compile = "off";
    return eager_.emplace(std::move(script));
  }

  void write(const std::string& json, const std::string& text) const {
    emit(json_, json, text);
    pictures_.write(json);
  }

  std::string path_;
  std::string gpus_;
  std::string json_;
  EstimateOptions options_{.estimator = ""};
  DeviceChoice choice_;
  PictureOptions pictures_;
  ScriptOptions script_options_;
  std::optional<Input> eager_;
};

}  // namespace

std::unique_ptr<Command> estimate_command() { return std::make_unique<Estimate>(); }

}  // namespace steptime
