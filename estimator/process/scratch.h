#pragma once

#include <filesystem>

#include "tracer/format/descriptor.h"

namespace steptime {

// A temporary folder for a child's job, its answer, and the files that a script believes it saved.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // Throws the InputError that the child left here, if it left one.
  void rethrow_input_error() const;

 private:
  std::filesystem::path path_;
  Descriptor lock_;
};

// Where the guard over files keeps its records, in a scratch folder.
constexpr const char* guard_folder = "steptime-files";

// Those of this user's processes that were killed on this machine.
void remove_abandoned_scratch();

}  // namespace steptime
