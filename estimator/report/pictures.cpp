#include "estimator/report/pictures.h"

#include <fmt/ranges.h>

#include <map>

#include "estimator/report/scheduled_step.h"
#include "tracer/format/json_writer.h"
#include "tracer/format/text.h"

namespace steptime {
namespace {

constexpr std::string_view page_template =
#include "page.inc"
    ;

// Adds the peak that each of its larger kernels is held to.
Json operator_json(const PricedStep& step, std::size_t index, std::map<double, std::string>& peaks) {
  const Operator& op = step.trace->operators[index];
  double flops = 0;
  double bytes = 0;
  for (const Kernel& kernel : work_on(step.device, op, *step.trace).work.kernels) {
    if (kernel.kind == KernelClass::host_to_device || kernel.kind == KernelClass::device_to_host) continue;
    flops += kernel.flops.count;
    bytes += kernel.traffic.count;
    if (kernel.kind > KernelClass::recurrent) continue;
    const double peak = peak_rate(step.device, kernel, op.flags).value;
    const bool tf32 = kernel.dtype == DType::float32 && peak > step.device.vector_peaks.at("fp32").value;
    peaks.emplace(peak, tf32 ? "tf32" : name_of(kernel.dtype));
  }
  const Seconds time = time_of(step.pricing.costs[index]);
  return {
      {"name", op.name}, {"shapes", input_shapes(op)}, {"flops", flops}, {"bytes", bytes}, {"us", microseconds(time)}};
}

// A rank's kernels on the fullest rank's clock, joined where they are too close to tell apart.
Json rank_lane_json(const ScheduledStep& step, const Schedule& shown) {
  Json spans = Json::array();
  const Seconds shift = step.schedule.start - shown.start;
  for (const KernelSpan& span : step.schedule.kernels) {
    const double start = microseconds(span.start + shift);
    const double end = microseconds(span.end + shift);
    const Phase phase = step.launch(span).phase;
    if (step.cost(span).engine != Engine::compute) continue;
    if (!spans.empty() && spans.back()[0] == phase &&
        std::abs(start - spans.back()[2].get<double>()) < microseconds(shown.step) / 2000) {
      spans.back()[2] = end;
    } else {
      spans.push_back({phase, start, end});
    }
  }
  return {{"rank", step.rank}, {"spans", spans}};
}

// estimator/report/page/*.js read this. The detail is the fullest rank's.
Json detail_json(const PricedStep& priced) {
  const std::vector<ScheduledStep> steps = scheduled_steps(priced);
  const ScheduledStep& step = *std::ranges::max_element(steps, {}, &ScheduledStep::peak_bytes);
  Json ranks = Json::array();
  for (std::size_t i = 0; steps.size() > 1 && i < steps.size(); ++i)
    ranks.push_back(rank_lane_json(steps[i], step.schedule));
  Json streams = Json::object();
  Json operators = Json::array();
  std::map<double, std::string> peaks{{priced.device.vector_peaks.at("fp32").value, "float32"}};
  for (std::size_t i = 0; i < step.costs.size(); ++i) operators.push_back(operator_json(priced, i, peaks));
  Json kernels = Json::array();
  for (const KernelSpan& span : step.schedule.kernels) {
    const Launch& launch = step.launch(span);
    if (!streams.contains(std::to_string(launch.stream)))
      streams[std::to_string(launch.stream)] = step.stream_name(launch.stream);
    kernels.push_back({launch.op, launch.module, launch.phase, launch.stream, span.kernel,
                       microseconds(span.host_start), microseconds(span.host_end), microseconds(span.start),
                       microseconds(span.end), microseconds(step.cost(span).total())});
  }
  Json waits = Json::array();
  for (const WaitSpan& wait : step.schedule.waits)
    waits.push_back({step.cause(wait), microseconds(wait.start), microseconds(wait.end)});
  Json roles = Json::array();
  for (std::size_t role = 0; role < role_count; ++role) roles.push_back(name_of(static_cast<Role>(role)));
  Json memory = Json::array();
  step.each_memory_point([&](Seconds time, const MemoryPoint& point) {
    Json kibibytes{microseconds(time), point.reserved_bytes / 1024};
    for (const std::int64_t bytes : point.allocated) kibibytes.push_back(bytes / 1024);
    memory.push_back(std::move(kibibytes));
  });
  return {{"us", microseconds(step.schedule.step)},
          {"bandwidth", priced.device.memory_bandwidth.value},
          {"peaks", peaks},
          {"operators", operators},
          {"modules", step.trace.modules},
          {"kernels", kernels},
          {"streams", streams},
          {"rank", step.rank},
          {"ranks", ranks},
          {"waits", waits},
          {"roles", roles},
          {"memory", memory}};
}

}  // namespace

std::string page_html(std::string_view report_json, std::span<const PricedStep> steps) {
  Json data{{"report", Json::parse(report_json)}, {"details", Json::array()}};
  for (const PricedStep& step : steps) data["details"].push_back(detail_json(step));
  // With no '<' in it, no name can end the element that holds it. The scripts then set names only as text.
  const std::string embedded = fmt::format("{}", fmt::join(split(json_line(data), '<'), "\\u003c"));
  constexpr std::string_view slot = "{{data}}";
  std::string page(page_template);
  return page.replace(page.find(slot), slot.size(), embedded);
}

}  // namespace steptime
