// The outside of the guard: it makes the store that a script's processes join, and says what they were kept from.
#pragma once

#include <optional>

#include "estimator/process/scratch.h"
#include "guard/store.h"
#include "steptime/trace.h"

namespace steptime {

struct Permissions {
  std::vector<std::string> kept;  // folders in which the script's changes last
  bool allows_network = false;
};

// When it goes, so do the script's changes, but for its finished downloads.
class Sandbox {
 public:
  // Real ranks on one machine give the same `job`, and so see each other's files.
  explicit Sandbox(const Permissions& permissions, const std::string& job = "");

  [[nodiscard]] const guard::Store& store() const { return store_; }
  [[nodiscard]] std::filesystem::path run_folder() const { return store_.run_folder(); }

  // One line for files and one for the network, where there is something to say.
  [[nodiscard]] std::vector<Assumption> held_back() const;
  // What the guard did that may have made the script fail, as sentences to follow that message. It may be empty.
  [[nodiscard]] std::string causes_of_failure() const;
  // Throws InputError if the script's writes ran out of room.
  void check_room() const;

  // For another run of the same processes.
  void clear() const;

 private:
  [[nodiscard]] guard::Store make_store(const Permissions& permissions, bool has_real_ranks) const;

  Scratch scratch_;
  guard::Store store_;
};

}  // namespace steptime
