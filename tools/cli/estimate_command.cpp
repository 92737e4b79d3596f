#include <iostream>

#include "tools/cli/device_options.h"
#include "tools/cli/job_options.h"
#include "tools/cli/output.h"
#include "tools/cli/script_options.h"

namespace steptime {
namespace {

class Estimate final : public Command {
 public:
  explicit Estimate(CLI::App& app)
      : Command(app, "estimate", "Estimate the step of a script, a saved trace or a profiler file") {
    cli.add_option("input", path_,
                   "A Python script, a saved trace, a profiler file, hf:NAME_OR_CONFIG, timm:NAME or torchvision:NAME")
        ->required();
    cli.add_option("--gpu", gpus_, "GPU names or device files, separated by commas")->join(',');
    cli.add_option("--estimator", options_.estimator,
                   "calibrated (the default), roofline, or benchmark on a real device");
    add_json_option(cli, json_);
    pictures_.add_to(cli);
    cli.add_flag("--blocking-launches", options_.blocking_launches, "What if the host waited for every kernel?");
    add_samples_option(cli, options_.samples_per_step);
    job_.add_to(cli);
    cli.add_flag_callback("--no-advice", [this] { options_.advice = false; }, "Leave out the advice");
    add_device_option(cli, choice_.device);
    add_benchmark_options(cli, choice_);
    script_options_.add_to(*this);
    script_options_.add_tracing_to(cli);
    script_options_.add_links_to(cli);
  }

  void run() override {
    choice_.cluster = script_options_.cluster();
    check_options(options_, choice_);
    const std::vector<std::string> outputs = pictures_.paths(json_);
    std::vector<std::string> inputs = job_.prices;
    inputs.push_back(path_);
    check_outputs(outputs, script_options_.inputs_with(inputs), gpus_);
    std::vector<std::string> price_notes;
    const Prices prices = read_prices(job_.prices, price_notes);
    check_apart(outputs, choice_);
    Input input(script_options_.script_at(path_));
    choice_.machine.timeout_seconds = input.script().timeout_seconds;
    Comparison outcome = Estimators(choice_).estimate(input, gpus_, options_);
    add_job(outcome.report, job_.job, prices, price_notes);
    const Report& report = outcome.report;
    const bool profiled = input.profile() != nullptr;
    const std::string json = profiled ? comparison_to_json(outcome) : report_to_json(report);
    emit(json_, json,
         !input.can_be_priced() ? comparison_to_text(outcome)
                                : (profiled ? measured_line(outcome.measured) : "") + report_to_text(report));
    pictures_.write(json, outcome.steps);
    if (json_ != "-") return;
    for (const Refusal& refusal : report.refused) std::cerr << "steptime: " << printable(refusal.reason) << '\n';
  }

 private:
  std::string path_;
  std::string gpus_;
  std::string json_;
  EstimateOptions options_{.estimator = ""};
  JobOptions job_;
  DeviceChoice choice_;
  PictureOptions pictures_;
  ScriptOptions script_options_;
};

}  // namespace

std::unique_ptr<Command> estimate_command(CLI::App& app) { return std::make_unique<Estimate>(app); }

}  // namespace steptime
