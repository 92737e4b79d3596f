// Carries out each change that the script asks for: in the overlay, or really where the store lets it through. Nothing
// real is changed and later restored, so a kill at any moment loses nothing.
#pragma once

#include <fcntl.h>

#include "guard/view.h"

namespace steptime::guard {

// If set, it gets the name of each file or link that this thread makes, and of each entry that it renames.
inline thread_local std::vector<std::string>* names_written = nullptr;

class Changes {
 public:
  Changes(const Store& store, const View& view) : store_(store), view_(view) {}

  // For writing or creating.
  [[nodiscard]] int open(int base, const std::string& path, int flags, mode_t mode) const;

  // A large real file that is opened for update, as data sets often are, is opened for reading instead, and copied
  // only once a write to it has failed. This flag, which means nothing to a reader, marks its descriptor.
  static constexpr int awaits_copy_flag = O_SYNC;
  [[nodiscard]] static bool awaits_copy(int descriptor);
  void copy_awaited(int descriptor) const;

  // Where the script's own copy of a file is.
  [[nodiscard]] std::string own_copy(const Place& file, bool keeps_bytes) const;
  // The entry on which to set a place's mode, owner, times or extended attributes.
  [[nodiscard]] std::string attribute_holder(const Place& place) const;

  // The rest need a ChangeLock that is older than their places.

  // The path at which to make a new entry other than a folder.
  [[nodiscard]] std::string room_for(const Place& place) const;
  void make_folder(const Place& place, mode_t mode) const;
  void make_hard_link(const Place& source, const Place& place) const;
  void remove(const Place& place, bool is_folder) const;
  void rename(const Place& source, const Place& destination) const;

 private:
  [[nodiscard]] bool is_own(const Place& place) const;
  [[nodiscard]] bool is_kept_folder(const std::string& name) const;
  [[nodiscard]] int open_existing(const Place& file, int flags) const;
  [[nodiscard]] std::string own_attributes(const Status& status) const;
  void check_right(const std::string& content, int right) const;
  void prepare_change_of(const Place& place) const;
  void check_removal(const Place& place, bool is_folder) const;
  void take_from_tree(const Place& place) const;
  void move_by_copying(const Place& source, const Place& destination) const;

  const Store& store_;
  const View& view_;
};

}  // namespace steptime::guard
