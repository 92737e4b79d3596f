// The options of hf:, timm: and torchvision: models. The command lists them, and the script that stands behind a
// model's name gets them checked and complete.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace steptime {

struct ModelOption {
  enum class Kind : std::uint8_t { count, choice, layout, flag };

  std::string_view names;  // between commas, the usual one first
  Kind kind;
  std::string_view usual;  // empty where there is no default
  std::string_view meaning;
  std::string_view choices{};  // between commas

  [[nodiscard]] std::string name() const { return std::string(names.substr(0, names.find(','))); }
  [[nodiscard]] std::string help() const;
};

[[nodiscard]] std::span<const ModelOption> model_options();

// `words` are the model's name and then its options. The JSON has the fields of Options in
// python/steptime/_named_models/workload.py. Throws InputError.
[[nodiscard]] std::string model_options_json(const std::vector<std::string>& words, int gpus);

}  // namespace steptime
