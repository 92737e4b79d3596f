#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iostream>
#include <set>

#include "estimator/compare/comparison.h"
#include "tools/cli/device_options.h"
#include "tools/cli/input.h"
#include "tools/cli/output.h"
#include "tools/cli/picture_options.h"

namespace steptime {
namespace {

void note(Measurement& measured, std::string message, bool warning) {
  measured.assumptions.push_back({.kind = "measurement", .message = std::move(message), .warning = warning});
}

class Compare final : public Command {
 public:
  Syntax syntax() override {
    Syntax syntax{"compare", "Hold every estimator against a measured step"};
    syntax.add({.names = "inputs",
                .target = &paths_,
                .help = "Scripts or models by name, which are run; profiler files; or saved traces, which are replayed",
                .required = true});
    syntax.add(device_option(choice_.device));
    syntax.add({"--gpu", &gpu_, "The measured device's name or device file, where steptime's own choice will not do"});
    syntax.add({"--no-benchmark", &no_benchmark_, "Compare the cost models alone"});
    syntax.add(steps_option(measure_options_));
    syntax.add(json_option(json_));
    pictures_.add_to(syntax);
    syntax.add(samples_option(options_.samples_per_step));
    add_benchmark_options(syntax, choice_);
    script_options_.add_to(syntax);
    return syntax;
  }

  void run() override {
    check_counts(measure_options_, options_.samples_per_step);
    std::vector<std::string> outputs = pictures_.paths();
    outputs.push_back(json_);
    check_outputs(outputs, paths_, gpu_);
    check_apart(outputs, choice_);
    if (paths_.size() > 1 && pictures_.wanted()) throw InputError("--html and --timeline draw one input at a time");
    if (!gpu_.empty() && find_devices(gpu_).size() > 1)
      throw InputError("a step is measured on one device; 'steptime estimate' prices it for others");
    std::vector<Input> inputs = open_inputs();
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
      comparisons.push_back(input.is_script()            ? of_script(input, estimators)
                            : input.profile() != nullptr ? of_profile(input, estimators)
                                                         : of_trace(input, estimators));
      if (options_.samples_per_step > 0)
        comparisons.back().measured.samples = static_cast<double>(options_.samples_per_step);
    }
    if (comparisons.size() > 1) return emit(json_, summary_to_json(comparisons), summary_to_text(comparisons));
    const std::string json = comparison_to_json(comparisons[0]);
    emit(json_, json, comparison_to_text(comparisons[0]));
    pictures_.write(json);
  }

 private:
  // All of them, before any long run. Among several, the words after -- are for the scripts alone.
  [[nodiscard]] std::vector<Input> open_inputs() const {
    const bool has_script = std::ranges::any_of(paths_, looks_like_script);
    std::vector<Input> inputs;
    for (const std::string& path : paths_) {
      Script script = script_options_.script_at(path);
      script.watches_further = false;  // the estimates are to be of the steps that are measured
      script.look_ahead_seconds = 0;
      if (has_script && !looks_like_script(path)) script.arguments.clear();
      inputs.emplace_back(std::move(script));
    }
    return inputs;
  }

  [[nodiscard]] Device real_device(Estimators& estimators, DeviceKind kind) const {
    Device own = estimators.machine().device(kind);
    if (gpu_.empty()) return own;
    Device named = find_device(gpu_);
    if (same_model(named.identity, own.identity)) return named;
    throw InputError(fmt::format("--gpu {} is not the device that would be measured: {}", gpu_,
                                 estimators.machine().setup(kind).text()));
  }

  Comparison of_script(Input& input, Estimators& estimators) {
    const DeviceKind kind = estimators.kind();
    const GpuIdentity hardware = estimators.machine().setup(kind).hardware;
    if (kind == DeviceKind::cuda) std::ignore = input.trace_for(real_device(estimators, kind).identity);  // fails early
    Comparison comparison{.measured = measure_script(input.script(), hardware, measure_options_)};
    const Trace& ran = comparison.measured.ran;
    const bool is_own_trace = kind == DeviceKind::cpu && !comparison.measured.compiled;
    if (kind == DeviceKind::cpu) input.use_trace(is_own_trace ? ran : trace_on_cpu(input.script(), hardware));
    estimators.machine().use_threads_of(ran);
    const Device device = real_device(estimators, kind);
    const Trace& trace = input.trace_for(device.identity);
    // The run shows the calls into PyTorch, which Inductor's kernels are not.
    if (!is_own_trace && !trace.compiled) comparison.differences = trace_differences(trace, ran);
    add_estimates(comparison, estimators, trace, device, !no_benchmark_);
    return comparison;
  }

  Comparison of_profile(Input& input, Estimators& estimators) {
    const Profile& profile = *input.profile();
    Comparison comparison{.measured = measurement_of(profile)};
    if (!input.can_be_priced()) return comparison;
    const bool is_this_cpu = !profile.has_gpu_activity && estimators.kind() == DeviceKind::cpu;
    if (gpu_.empty() && !is_this_cpu && (!profile.has_gpu_activity || profile.trace.gpu.id.empty())) {
      note(comparison.measured,
           profile.has_gpu_activity
               ? "There are no estimates, as the file's GPU is not in the table: name it with --gpu."
               : "There are no estimates, as the file shows no GPU: if it was made on this "
                 "machine's CPU, add --device cpu.",
           true);
      return comparison;
    }
    const Device device =
        gpu_.empty() && is_this_cpu ? estimators.machine().device(DeviceKind::cpu) : input.devices(gpu_)[0];
    if (profile.has_gpu_activity && !profile.trace.gpu.id.empty() && !same_model(device.identity, profile.trace.gpu)) {
      note(comparison.measured,
           fmt::format("The estimates are for {}, which is not the GPU that was profiled.", device.identity.id), true);
    }
    const bool with_benchmark = !no_benchmark_ && estimators.benchmark().can_price(device);
    if (!with_benchmark && !no_benchmark_)
      note(comparison.measured,
           fmt::format("The operator benchmark is left out: it needs a real {}.", device.identity.id), false);
    std::vector<bool> unpriced;
    unpriced.reserve(profile.operators.size());
    for (const ProfiledOperator& op : profile.operators) unpriced.push_back(op.unpriced.has_value());
    add_estimates(comparison, estimators, profile.trace, device, with_benchmark, unpriced);
    return comparison;
  }

  // An operator that cannot run here is taken out of the step, for the measurement and the estimates alike.
  Comparison of_trace(Input& input, Estimators& estimators) {
    const Trace& whole = *input.fixed_trace();
    const DeviceKind kind = choice_.device.empty() ? kind_of(whole.gpu) : estimators.kind();
    if (kind == DeviceKind::cpu) estimators.machine().use_threads_of(whole);
    const Device device = real_device(estimators, kind);
    const std::vector<std::string> failures = estimators.benchmark().price(whole, device).failures;
    std::set<std::string> left_out;
    std::vector<bool> failed;
    for (std::size_t i = 0; i < failures.size(); ++i) {
      if (failed.emplace_back(!failures[i].empty())) left_out.insert(whole.operators[i].name);
    }
    if (std::ranges::count(failed, false) == 0)
      throw InputError(fmt::format("no operator of {} runs here: {}", input.script().path, failures.at(0)));
    input.use_trace(without_operators(whole, failed));
    const Trace& trace = *input.fixed_trace();
    Comparison comparison{.measured = measure_replay(trace, estimators.machine().setup(kind).hardware,
                                                     input.script().timeout_seconds, measure_options_)};
    if (!left_out.empty()) {
      note(comparison.measured,
           fmt::format("This is not the whole step. Left out of every figure, since they cannot run here: {}.",
                       fmt::join(left_out, ", ")),
           true);
    }
    add_estimates(comparison, estimators, trace, device, !no_benchmark_);
    return comparison;
  }

  void add_estimates(Comparison& comparison, Estimators& estimators, const Trace& trace, const Device& device,
                     bool with_benchmark, const std::vector<bool>& unpriced = {}) {
    std::vector<std::string_view> names{"roofline"};
    if (best_model_for(device) != names[0]) names.push_back(best_model_for(device));
    if (with_benchmark) names.emplace_back("benchmark");
    for (const std::string_view name : names) {
      EstimateOptions options = options_;
      options.estimator = name;
      if (const auto pricing = estimators.add(comparison.report, trace, device, options)) {
        add_classes(comparison, trace, *pricing, unpriced);
        pictures_.add(trace, device, *pricing);
      }
    }
    if (comparison.report.results.empty()) note(comparison.measured, comparison.report.refused.at(0).reason, true);
  }

  std::vector<std::string> paths_;
  std::string gpu_;
  std::string json_;
  bool no_benchmark_ = false;
  EstimateOptions options_{.advice = false};
  DeviceChoice choice_;
  MeasureOptions measure_options_;
  PictureOptions pictures_;
  ScriptOptions script_options_;
};

}  // namespace

std::unique_ptr<Command> compare_command() { return std::make_unique<Compare>(); }

}  // namespace steptime
