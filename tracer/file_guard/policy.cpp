#include "tracer/file_guard/policy.h"

#include <algorithm>
#include <array>
#include <filesystem>

namespace steptime::file_guard {
namespace {

constexpr std::array cache_variables{"XDG_CACHE_HOME",          "HF_HOME",           "HF_HUB_CACHE",
                                     "HUGGINGFACE_HUB_CACHE",   "HF_DATASETS_CACHE", "HF_MODULES_CACHE",
                                     "TRANSFORMERS_CACHE",      "TORCH_HOME",        "TORCH_EXTENSIONS_DIR",
                                     "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR",  "STEPTIME_CACHE"};

bool ends_with_any(const std::string& path, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) { return path.ends_with(ending); });
}

bool is_lock(const std::string& path) { return ends_with_any(path, {".lock", ".lck", "/lock", "/LOCK"}); }

bool is_named_like_weights(const std::string& path) {
  return ends_with_any(path, {".pt", ".pth", ".pth.tar", ".pt2", ".ckpt", ".safetensors", ".distcp", ".onnx", ".h5"});
}

bool is_the_kernels(const std::string& path) { return is_within(path, "/proc") || is_within(path, "/sys"); }

std::string setting(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

std::string real_path(std::string path) {
  if (path.starts_with("~/")) path.replace(0, 1, setting("HOME"));
  std::error_code ignored;
  return std::filesystem::weakly_canonical(std::filesystem::absolute(path + "/.", ignored), ignored) / "";
}

}  // namespace

Policy::Policy(const Records& records)
    : records_(records),
      project_(real_path(".")),
      temporary_(real_path(setting("TMPDIR", "/tmp"))),
      started_(status_of(records.root()).value_or(Status())) {}

// The settings are read each time, since scripts change them.
bool Policy::is_cache(const std::string& path) const {
  if ((path + '/').find("/__pycache__/") != std::string::npos) return true;
  if (folder_of(path).find("/torchinductor_") != std::string::npos) return true;
  std::vector<std::string> folders{"~/.cache", "~/.triton", "/dev/shm"};
  for (const char* variable : cache_variables) folders.push_back(setting(variable));
  return std::ranges::any_of(folders, [&](const std::string& given) {
    const std::string folder = given.empty() ? "" : real_path(given);
    // HF_HOME=/scratch/me must not exempt the project below it.
    return !folder.empty() && (path + '/').starts_with(folder) && !project_.starts_with(folder) &&
           !real_path("~/").starts_with(folder);
  });
}

bool Policy::is_scripts_own(const std::string& path, const Status& status) const {
  if (records_.holds(path)) return true;
  if (const Mark mark = records_.mark_of(path); mark != Mark::none) return mark != Mark::aliased;
  // What a child program, such as a compiler, wrote in the script's temporary folder.
  const auto time_of = [](const Status& of) { return std::pair(of.st_mtim.tv_sec, of.st_mtim.tv_nsec); };
  if (time_of(status) < time_of(started_)) return false;
  for (std::string folder = folder_of(path); folder != "/"; folder = folder_of(folder)) {
    if (records_.mark_of(folder) == Mark::made_private) return true;
  }
  return false;
}

bool Policy::protects(const std::string& path, bool strictly) const {
  const auto status = status_of(path);
  if (!status || !(S_ISREG(status->st_mode) || S_ISDIR(status->st_mode) || S_ISLNK(status->st_mode))) return false;
  if (is_the_kernels(path) || is_scripts_own(path, *status)) return false;
  if (strictly) return true;
  if (is_lock(path) && status->st_size == 0) return false;
  return is_named_like_weights(path) || !is_cache(path);  // some projects keep their checkpoints in ~/.cache
}

bool Policy::protects_tree(const std::string& path, bool strictly) const {  // NOLINT(misc-no-recursion)
  if (protects(path, strictly)) return true;
  return is_folder(path) && std::ranges::any_of(names_in(path), [&](const std::string& name) {
           return protects_tree(joined(path, name), strictly);
         });
}

bool Policy::must_pass(const std::string& path, Purpose purpose) const {
  if (is_the_kernels(path)) return false;
  if (purpose == Purpose::saver) return true;
  const bool is_suspect = purpose == Purpose::passing || (purpose == Purpose::unknown && is_named_like_weights(path));
  return (is_suspect || sealed_) && !is_lock(path) && !is_cache(path);
}

bool Policy::is_private_temporary(const std::string& path, bool is_private) const {
  if (!path.starts_with(temporary_)) return false;
  const std::string top = path.substr(0, path.find('/', temporary_.size()));
  const Mark mark = records_.mark_of(top);
  return (top == path && is_private) || mark == Mark::made_private || mark == Mark::passing;
}

}  // namespace steptime::file_guard
