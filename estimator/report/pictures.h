// A report as a web page, and a step as a timeline for Perfetto. See docs/pictures.md.
#pragma once

#include <span>
#include <string>

#include "steptime/pricing.h"

namespace steptime {

// What lies behind one of a report's results.
struct PricedStep {
  const Trace* trace = nullptr;
  Device device;
  Pricing pricing;
};

// One self-contained page, from the JSON of a report or a plan. `steps` follows its results; those beyond its end
// are shown without their charts.
[[nodiscard]] std::string page_html(std::string_view report_json, std::span<const PricedStep> steps);

// In the Trace Event Format, with a process for each step.
[[nodiscard]] std::string timeline_json(std::span<const PricedStep> steps);

}  // namespace steptime
