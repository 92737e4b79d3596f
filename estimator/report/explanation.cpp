#include "estimator/report/explanation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "costmodel/calibrated/calibrated.h"
#include "estimator/report/quantities.h"
#include "estimator/report/text_layout.h"
#include "steptime/pricing.h"
#include "steptime/report.h"
#include "tracer/format/json_writer.h"

namespace steptime {
namespace {

struct ExplainedOperator {
  std::string name;
  std::string inputs;
  double calls = 0;  // in a step
  Seconds time{};    // of them all
  std::vector<ExplainedKernel> kernels;
};

std::vector<ExplainedOperator> explain_operators(const Trace& trace, const Device& device) {
  constexpr std::size_t inputs_shown = 3;
  const std::vector<double> calls = calls_by_operator(trace);
  const CalibratedModel model(device, sustained_load(device, trace, calls));
  std::vector<ExplainedOperator> explained;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const Operator& op = trace.operators[i];
    ExplainedOperator entry{.name = op.name,
                            .inputs = first_few(input_texts(op), inputs_shown, " "),
                            .calls = calls[i],
                            .kernels = model.cost(op, trace).kernels};
    for (const ExplainedKernel& kernel : entry.kernels) entry.time += kernel.time * entry.calls;
    if (entry.time > Seconds{}) explained.push_back(std::move(entry));
  }
  std::ranges::stable_sort(explained, std::greater{}, &ExplainedOperator::time);
  return explained;
}

Json kernel_json(const ExplainedKernel& kernel) {
  Json terms;
  for (const auto& [name, time] : kernel.terms) terms[name] = ms(time);
  return {{"kind", kernel.kind},
          {"launches", kernel.launches},
          {"ms", ms(kernel.time)},
          {"terms_ms", terms},
          {"evidence", name_of(kernel.evidence)}};
}

std::string explanation_json(const Device& device, const std::vector<ExplainedOperator>& explained) {
  const Json operators = list_json(explained, [](const ExplainedOperator& op) -> Json {
    const Json kernels = list_json(op.kernels, kernel_json);
    return {{"name", op.name}, {"inputs", op.inputs}, {"calls", op.calls}, {"ms", ms(op.time)}, {"kernels", kernels}};
  });
  return json_document({{"format", "steptime-explanation"},
                        {"schema_version", 1},
                        {"gpu", device.identity.id},
                        {"operators", operators}});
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
    const bool was_never_timed =
        std::ranges::max(op.kernels, {}, &ExplainedKernel::evidence).evidence >= Evidence::assumed;
    if (i >= top && !was_never_timed) continue;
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

}  // namespace

Explanation explain(const Trace& trace, const Device& device, std::size_t top) {
  const auto explained = explain_operators(trace, device);
  return {.json = explanation_json(device, explained), .text = explanation_text(device, explained, top)};
}

}  // namespace steptime
