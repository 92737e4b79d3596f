#include "estimator/run/script.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cstring>

#include "steptime/error.h"
#include "tracer/format/text.h"

namespace steptime {
namespace fs = std::filesystem;

bool is_model_name(std::string_view input) {
  return input.starts_with("hf:") || input.starts_with("timm:") || input.starts_with("torchvision:");
}

bool names_no_file(std::string_view input) { return is_model_name(input) || input.starts_with(module_prefix); }

std::string located(const std::string& input) {
  std::error_code ignored;
  const bool is_a_file = fs::exists(input, ignored) && !fs::is_directory(input, ignored);  // a checkout has its package
  if (is_a_file || input.find_first_of("/:") != std::string::npos) return input;
  const char* path = std::getenv("PATH");
  const std::string folders = fs::path(default_python()).parent_path().string() + ':' + (path != nullptr ? path : "");
  for (const std::string_view folder : split(folders, ':')) {
    const fs::path file = fs::path(folder) / input;
    if (fs::is_regular_file(file, ignored) && ::access(file.c_str(), X_OK) == 0) return file;
  }
  return input;
}

std::string start_of_file(const std::string& path) {
  std::string start(4096, '\0');
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  const ssize_t size = file ? ::read(file.get(), start.data(), start.size()) : -1;
  if (size < 0) throw InputError(fmt::format("cannot read {}: {}", path, std::strerror(errno)));
  return start.substr(0, size);
}

Launcher launcher() {
  const auto number = [](const char* name, int fallback) {
    const char* const value = std::getenv(name);
    return number_in<int>(value != nullptr ? value : "").value_or(fallback);
  };
  const Launcher found{.rank = number("RANK", 0),
                       .processes = number("WORLD_SIZE", 1),
                       .job = fmt::format("job-{}-{}", ::getuid(), number("MASTER_PORT", ::getppid()))};
  // A cluster's job may set the other two for a shell, in which no torchrun has run.
  return found.processes > 1 && std::getenv("LOCAL_RANK") != nullptr ? found : Launcher();
}

}  // namespace steptime
