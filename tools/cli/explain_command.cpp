#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "estimator/report/quantities.h"
#include "estimator/report/text_layout.h"
#include "steptime/calibrated.h"
#include "steptime/pricing.h"
#include "steptime/report.h"
#include "tools/cli/input.h"
#include "tools/cli/output.h"

namespace steptime {
namespace {

struct ExplainedOperator {
  std::string name;
  std::string inputs;
  double calls = 0;  // in a step
  Seconds time{};    // of them all
  std::vector<ExplainedKernel> kernels;
};

std::string inputs_text(const Operator& op) {
  constexpr std::size_t most = 3;
  const std::vector<const TensorMeta*> inputs = op.inputs();
  std::vector<std::string> shown;
  for (const TensorMeta* input : std::span(inputs).first(std::min(most, inputs.size()))) {
    shown.push_back(fmt::format("{}[{}]", name_of(input->dtype), fmt::join(input->sizes, ",")));
  }
  if (inputs.size() > most) shown.push_back(fmt::format("and {} more", inputs.size() - most));
  return fmt::format("{}", fmt::join(shown, " "));
}

std::vector<ExplainedOperator> explain_operators(const Trace& trace, const Device& device) {
  const CalibratedModel model(device);
  const std::vector<double> calls = calls_by_operator(trace);
  std::vector<ExplainedOperator> explained;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const Operator& op = trace.operators[i];
    ExplainedOperator entry{
        .name = op.name, .inputs = inputs_text(op), .calls = calls[i], .kernels = model.cost(op, trace).kernels};
    for (const ExplainedKernel& kernel : entry.kernels) entry.time += kernel.time * entry.calls;
    if (entry.time > Seconds{}) explained.push_back(std::move(entry));
  }
  std::ranges::stable_sort(explained, std::greater{}, &ExplainedOperator::time);
  return explained;
}

std::string explanation_json(const Device& device, const std::vector<ExplainedOperator>& explained) {
  using Json = nlohmann::ordered_json;
  Json operators = Json::array();
  for (const ExplainedOperator& op : explained) {
    Json kernels = Json::array();
    for (const ExplainedKernel& kernel : op.kernels) {
      Json terms;
      for (const auto& [name, time] : kernel.terms) terms[name] = Milliseconds(time).count();
      kernels.push_back({{"kind", kernel.kind},
                         {"launches", kernel.launches},
                         {"ms", Milliseconds(kernel.time).count()},
                         {"terms_ms", terms},
                         {"evidence", name_of(kernel.evidence)}});
    }
    operators.push_back({{"name", op.name},
                         {"inputs", op.inputs},
                         {"calls", op.calls},
                         {"ms", Milliseconds(op.time).count()},
                         {"kernels", kernels}});
  }
  const Json document{
      {"format", "steptime-explanation"}, {"schema_version", 1}, {"gpu", device.identity.id}, {"operators", operators}};
  return document.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::string kernel_time_text(Seconds time) {
  return time < Milliseconds{1} ? number_text(Microseconds(time).count()) + " us" : time_text(time);
}

// The top operators, and any others whose price rests on no timing.
std::string explanation_text(const Device& device, const std::vector<ExplainedOperator>& explained, std::size_t top) {
  std::string text =
      printable(fmt::format("The calibrated model's terms on {}, for one call of each operator.", device.identity.id)) +
      '\n';
  for (std::size_t i = 0; i < explained.size(); ++i) {
    const ExplainedOperator& op = explained[i];
    const bool doubtful = std::ranges::max(op.kernels, {}, &ExplainedKernel::evidence).evidence >= Evidence::assumed;
    if (i >= top && !doubtful) continue;
    text += '\n' +
            printable(fmt::format("{} {}: {} in {:g} call{}", op.name, op.inputs, time_text(op.time), op.calls,
                                  op.calls == 1 ? "" : "s")) +
            '\n';
    for (const ExplainedKernel& kernel : op.kernels) {
      auto terms = kernel.terms;
      std::erase_if(terms, [&](const auto& term) { return term.second < kernel.time / 20; });
      std::ranges::stable_sort(terms, std::greater{}, [](const auto& term) { return term.second; });
      std::vector<std::string> parts;
      parts.reserve(terms.size());
      for (const auto& [name, time] : terms) parts.push_back(fmt::format("{} {}", name, kernel_time_text(time)));
      text += bullet_text(fmt::format("{}, {}, {}: {}", kernel.kind, kernel_time_text(kernel.time),
                                      name_of(kernel.evidence), fmt::join(parts, ", ")));
    }
  }
  return text;
}

class Explain final : public Command {
 public:
  Syntax syntax() override {
    Syntax syntax{"explain", "Show the terms behind the calibrated cost of each operator"};
    syntax.add({.names = "input", .target = &path_, .help = "As for estimate", .required = true});
    syntax.add({"--gpu", &gpu_, "A GPU's name or device file"});
    syntax.add({.names = "--top", .target = &top_, .help = "How many operators to print", .shows_default = true});
    syntax.add(json_option(json_));
    script_options_.add_to(syntax);
    script_options_.add_tracing_to(syntax);
    return syntax;
  }

  void run() override {
    if (top_ < 0) throw InputError("--top cannot be negative");
    check_outputs({json_}, {path_}, gpu_);
    Input input(script_options_.script_at(path_));
    if (!input.can_be_priced())
      throw InputError(fmt::format("{} has no shapes; profile with record_shapes=True", path_));
    const std::vector<Device> devices = input.devices(gpu_);
    if (devices.size() > 1) throw InputError("explain takes one GPU");
    const Device& device = devices.at(0);
    const auto explained = explain_operators(input.trace_for(device.identity), device);
    emit(json_, explanation_json(device, explained),
         explanation_text(device, explained, static_cast<std::size_t>(top_)));
  }

 private:
  std::string path_;
  std::string gpu_;
  std::string json_;
  int top_ = 12;
  ScriptOptions script_options_;
};

}  // namespace

std::unique_ptr<Command> explain_command() { return std::make_unique<Explain>(); }

}  // namespace steptime
