// Which entries the script may really change, and which of its new ones last.
#pragma once

#include <atomic>
#include <cstdint>

#include "tracer/file_guard/records.h"

namespace steptime::file_guard {

// What Python knows about a file that is being opened. python/steptime/_file_guard/native.py has the same list.
enum class Purpose : std::uint8_t {
  unknown,  // native code, or os.open
  log,      // text that is appended
  lasting,  // other text, or bytes before the GPU's first use
  passing,  // bytes after that
  saver,    // a checkpoint
};

class Policy {
 public:
  explicit Policy(const Records& records);

  // While it is sealed, no new entry lasts, and no file outside the caches changes.
  void seal(bool sealed) { sealed_ = sealed; }
  [[nodiscard]] bool is_sealed() const { return sealed_; }

  // Whether a real entry must stay as it is. `strictly` drops the exemptions for caches and locks.
  [[nodiscard]] bool protects(const std::string& path, bool strictly = false) const;
  [[nodiscard]] bool protects_tree(const std::string& path, bool strictly = false) const;

  // Whether a new entry at a real path must not outlive the run. A folder's path ends with a slash.
  [[nodiscard]] bool must_pass(const std::string& path, Purpose purpose) const;
  // In the system's temporary folder and closed to others. Compilers and sockets need such entries to be real.
  [[nodiscard]] bool is_private_temporary(const std::string& path, bool is_private = false) const;

 private:
  [[nodiscard]] bool is_cache(const std::string& path) const;
  [[nodiscard]] bool is_scripts_own(const std::string& path, const Status& status) const;

  const Records& records_;
  std::string project_;
  std::string temporary_;
  Status started_;
  std::atomic<bool> sealed_ = false;
};

}  // namespace steptime::file_guard
