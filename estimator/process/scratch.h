#pragma once

#include <filesystem>

#include "tracer/format/descriptor.h"

namespace steptime {

// A temporary folder for a child's job and its answer, or for the guard's store.
class Scratch {
 public:
  // With a name, this user's processes that give the same one share the folder, and the last of them removes it.
  explicit Scratch(const std::string& shared_name = "");
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  // Keeps the folder's other users out while it is set up, for as long as the descriptor is open.
  [[nodiscard]] Descriptor take_turn() const;

  // Throws the InputError that the child left here, if it left one.
  void rethrow_input_error() const;

 private:
  [[nodiscard]] Descriptor mark_in_use() const;

  std::filesystem::path path_;
  Descriptor in_use_;
};

// Those of this user's processes that were killed on this machine.
void remove_abandoned_scratch();

}  // namespace steptime
