// Where a command's results go.
#pragma once

#include <string>
#include <vector>

#include "estimator/report/pictures.h"
#include "tools/cli/command.h"

namespace steptime {

// --json FILE, where "-" is standard output.
void add_json_option(CLI::App& cli, std::string& path);

// Throws InputError, before any long work, where an output cannot be written, is named twice, or would overwrite an
// input or a device file in `gpus`. Outputs that are empty were not asked for.
void check_outputs(const std::vector<std::string>& outputs, std::vector<std::string> inputs,
                   const std::string& gpus = {});

// Prints the text and saves the document at `path`, if there is one. With "-", it prints the document alone.
void emit(const std::string& path, const std::string& document, const std::string& text);

// --html and --timeline.
struct PictureOptions {
  std::string html;
  std::string timeline;

  void add_to(CLI::App& cli);
  // With `json`, for check_outputs(). Throws InputError.
  [[nodiscard]] std::vector<std::string> paths(const std::string& json) const;
  void write(std::string_view report_json, std::span<const PricedStep> steps) const;
};

}  // namespace steptime
