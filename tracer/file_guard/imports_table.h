// Points the functions that loaded libraries import at other ones, as LD_PRELOAD would, but in a running process.
#pragma once

#include <functional>
#include <set>
#include <string_view>
#include <vector>

namespace steptime::file_guard {

class ImportsTable {
 public:
  // Null leaves a function alone.
  using Replacement = std::function<void*(std::string_view symbol)>;

  // In each library that is new since the last call, but for this one, the C library and the GPU's driver.
  void replace(const Replacement& replacement_for);
  void restore();

 private:
  struct Replaced {
    void** slot;
    void* original;
    bool is_read_only;
  };

  std::set<const void*> seen_;  // by their program headers
  std::vector<Replaced> replaced_;
};

}  // namespace steptime::file_guard
