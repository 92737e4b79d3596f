#include "tools/cli/output.h"

#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <set>

#include "steptime/device.h"
#include "steptime/error.h"
#include "steptime/files.h"

namespace steptime {
namespace fs = std::filesystem;

void add_json_option(CLI::App& cli, std::string& path) {
  cli.add_option("--json", path, "Write the report as JSON to this file; - for standard output");
}

void check_outputs(const std::vector<std::string>& outputs, std::vector<std::string> inputs, const std::string& gpus) {
  std::ranges::copy(split_gpu_list(gpus), std::back_inserter(inputs));
  std::set<fs::path> seen;
  for (const std::string& output : outputs) {
    if (output.empty()) continue;
    std::error_code ignored;
    if (output != "-") {
      for (const std::string& input : inputs) {
        if (fs::equivalent(input, output, ignored))
          throw InputError(fmt::format("{} is an input, and would be overwritten", output));
      }
      check_writable(output);
    }
    if (!seen.insert(fs::weakly_canonical(fs::absolute(output), ignored)).second)
      throw InputError(fmt::format("two outputs would both be written to {}", output));
  }
}

void emit(const std::string& path, const std::string& document, const std::string& text) {
  if (!(std::cout << (path == "-" ? document : text) << std::flush))
    throw InputError("cannot write to standard output");
  if (!path.empty() && path != "-") write_atomically(path, document);
}

void PictureOptions::add_to(CLI::App& cli) {
  cli.add_option("--html", html, "Write the report as one web page, with charts, to this file");
  cli.add_option("--timeline", timeline, "Write the estimated step to this file, for ui.perfetto.dev");
}

std::vector<std::string> PictureOptions::paths(const std::string& json) const {
  if (html == "-" || timeline == "-") throw InputError("--html and --timeline take the name of a file");
  return {html, timeline, json};
}

void PictureOptions::write(std::string_view report_json, std::span<const PricedStep> steps) const {
  if (!html.empty()) write_atomically(html, page_html(report_json, steps));
  if (!timeline.empty()) write_atomically(timeline, timeline_json(steps));
}

}  // namespace steptime
