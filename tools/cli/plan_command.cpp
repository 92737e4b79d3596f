#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <iostream>

#include "estimator/run/plan_runs.h"
#include "steptime/files.h"
#include "tools/cli/job_options.h"
#include "tools/cli/output.h"
#include "tools/cli/script_options.h"
#include "tracer/format/text.h"

namespace steptime {
namespace {

using Arguments = std::vector<std::string>;

class PlanCommand final : public Command {
 public:
  explicit PlanCommand(CLI::App& app)
      : Command(app, "plan", "Rank GPUs and a script's settings by throughput and cost") {
    cli.add_option("input", path_,
                   "A Python script, hf:NAME_OR_CONFIG, timm:NAME, torchvision:NAME, a saved trace or a profiler file")
        ->required();
    cli.add_option("--gpu", gpus_, "GPU names or device files, separated by commas (default: those with a price)")
        ->join(',');
    cli.add_option("--vary", varied_,
                   "A flag of the script and its values, as in --vary=--batch-size=8,16,32; or a switch")
        ->allow_extra_args(false);
    cli.add_option("--find-max", request_.maximised_flag,
                   "Search for the largest value of this flag that fits, as in --find-max=--batch-size");
    cli.add_option("--global-batch", request_.layouts.global_batch,
                   "With --parallel auto: the samples in a step, on all GPUs together");
    job_.add_to(cli);
    const auto set_tokens = [this](const std::string& text) {
      request_.tokens_per_sample = parse_amount(text, "--tokens-per-sample");
    };
    cli.add_option_function<std::string>("--tokens-per-sample", set_tokens,
                                         "The sequence length, where the guess is wrong");
    cli.add_option("--samples-per-step", request_.options.samples_per_step,
                   "The batch size, where it is not varied and the guess is wrong");
    cli.add_option("--estimator", request_.options.estimator, "How operators are priced")->capture_default_str();
    add_json_option(cli, json_);
    cli.add_option("--csv", csv_, "Write a row for each combination to this file; - for standard output");
    cli.add_option("--html", html_, "Write the ranking as a web page to this file");
    script_options_.add_to(*this);
    script_options_.add_tracing_to(cli);
    script_options_.add_links_to(cli);
  }

  void run() override {
    Arguments inputs = job_.prices;
    inputs.push_back(path_);
    check_outputs({json_, csv_, html_}, script_options_.inputs_with(inputs), gpus_);
    if (html_ == "-") throw InputError("--html takes the name of a file");
    const std::vector<Script> scripts = script_options_.scripts_at(path_);
    std::map<int, World> worlds;
    for (const Script& each : scripts) {
      if (each.world) worlds[request_.gpu_counts.emplace_back(each.world->gpus)] = *each.world;
    }
    Script script = scripts[0];
    complete_request(script);
    if (!names_no_file(path_) && !std::filesystem::exists(script.path))
      std::ignore = read_text(path_);              // names the fault
    std::ignore = looks_like_script(script.path);  // and so does this

    auto [plan, script_failed, interruption] = run_plan(request_, std::move(script), std::move(worlds));
    plan.notes.insert(plan.notes.end(), price_notes_.begin(), price_notes_.end());
    const bool answered = !plan.combinations.empty() && plan.combinations[0].result;
    if (answered) write(plan);
    if (interruption) std::rethrow_exception(interruption);
    if (answered) return;
    std::cerr << plan_to_text(plan);
    if (script_failed) throw ScriptFailed("every combination failed");
    throw InputError("every combination failed");
  }

 private:
  void complete_request(Script& script) {
    request_.prices = read_prices(job_.prices, price_notes_);
    request_.job = job_.job;
    for (const std::string& text : varied_) request_.axes.push_back(parse_axis(text));
    if (request_.maximised_flag.find_first_of("=, ") != std::string::npos)
      throw InputError("--find-max takes a flag alone, as in --find-max=--batch-size");
    if (!request_.maximised_flag.empty()) request_.maximised_flag = parse_axis(request_.maximised_flag).flag;
    const bool searches = std::erase(script.arguments, "--parallel=auto") > 0;
    if (searches != (request_.layouts.global_batch > 0) || request_.layouts.global_batch < 0)
      throw InputError("--parallel auto and a positive --global-batch go together");
    if (searches) narrow_search(script.arguments);
    if (is_model_name(path_)) vary_model_options(script.arguments);
    request_.source =
        fmt::format("{}{}{}", path_, script.arguments.empty() ? "" : " ", fmt::join(script.arguments, " "));
    if (!gpus_.empty()) request_.devices = find_devices(gpus_);
    if (gpus_.empty()) {
      for (const auto& [gpu, price] : request_.prices) request_.devices.push_back(find_device(gpu));
    }
    for (Device& device : request_.devices) device.cluster = script_options_.cluster();
    request_.check();
  }

  void narrow_search(Arguments& arguments) {
    if (!request_.maximised_flag.empty()) throw InputError("--parallel auto chooses the batch; leave out --find-max");
    request_.layouts.always_checkpoints = std::erase(arguments, "--checkpointing") > 0;
    std::erase_if(arguments, [&](const std::string& argument) {
      if (argument.starts_with("--micro-batches=") ||
          (argument.starts_with("--mode=") && !argument.starts_with("--mode=train")))
        throw InputError(fmt::format("--parallel auto trains, and chooses the micro-batches; leave out {}", argument));
      if (!argument.starts_with("--batch-size=")) return false;
      for (const std::string& size : parse_axis(argument).values)
        request_.layouts.batch_sizes.push_back(std::llround(std::clamp(parse_amount(size, "--batch-size"), 1.0, 1e9)));
      return true;
    });
  }

  // A model's own options take lists here. With no batch size, the largest is sought.
  void vary_model_options(Arguments& arguments) {
    std::erase_if(arguments, [&](const std::string& argument) {
      // A layout with degrees has commas of its own, so several go between slashes.
      constexpr std::string_view parallel = "--parallel=";
      const bool has_degrees =
          argument.starts_with(parallel) && argument.find_first_of("=/", parallel.size()) != std::string::npos;
      if (argument.find(has_degrees ? '/' : ',') == std::string::npos) return false;
      Axis axis = has_degrees ? Axis{.flag = "--parallel"} : parse_axis(argument);
      for (const std::string_view layout : has_degrees ? split(std::string_view(argument).substr(parallel.size()), '/')
                                                       : std::vector<std::string_view>())
        axis.values.emplace_back(layout);
      request_.axes.push_back(std::move(axis));
      return true;
    });
    if (request_.layouts.global_batch > 0) return;
    const auto is_batch = [](const std::string& flag) { return flag.starts_with("--batch"); };
    if (request_.maximised_flag.empty() && std::ranges::none_of(arguments, is_batch) &&
        std::ranges::none_of(request_.axes, is_batch, &Axis::flag)) {
      request_.maximised_flag = "--batch-size";
    }
  }

  void write(const Plan& plan) const {
    const std::string json = plan_to_json(plan);
    if (!html_.empty()) write_atomically(html_, page_html(json, {}));
    if (!csv_.empty() && csv_ != "-") write_atomically(csv_, plan_to_csv(plan));
    emit(json_, json, csv_ == "-" ? plan_to_csv(plan) : plan_to_text(plan));
  }

  std::string path_;
  std::string gpus_;
  std::string json_;
  std::string csv_;
  std::string html_;
  Arguments varied_;
  JobOptions job_;
  Arguments price_notes_;
  PlanRequest request_;
  ScriptOptions script_options_;
};

}  // namespace

std::unique_ptr<Command> plan_command(CLI::App& app) { return std::make_unique<PlanCommand>(app); }

}  // namespace steptime
