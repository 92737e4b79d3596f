// The disk as the script sees it: the store's tree laid over the real one.
//
// A folder in the tree is either new, or stands over a real folder, which a hidden link in it names. The real folder's
// entries show through, but for those that the tree has or says are gone. A real file that was renamed is not copied:
// the tree has an alias for it. One that was written to has a copy, which goes by its inode, as hard links require.
#pragma once

#include <map>

#include "guard/store.h"

namespace steptime::guard {

struct Place {
  std::string name;            // the absolute path as the script knows it, with no link on the way
  std::string folder;          // where its folder really is
  std::string content;         // where it really is; empty if there is nothing of that name
  Status status{};             // of the content
  bool is_descriptor = false;  // it was named as /proc/PID/fd/N

  [[nodiscard]] bool exists() const { return !content.empty(); }
  [[nodiscard]] bool is_folder() const { return exists() && S_ISDIR(status.st_mode); }
  // Where it would be without the guard.
  [[nodiscard]] std::string beneath() const { return joined(folder, last_part_of(name)); }
};

class View {
 public:
  explicit View(const Store& store) : store_(store) {}

  // A quick test that the kernel, given this path, finds what the script should. `base` is a folder's descriptor or
  // AT_FDCWD. False means only that find() must say.
  [[nodiscard]] bool is_untouched(int base, const char* path, bool follows) const;

  // Walks a path as the kernel would. The last part may be missing.
  [[nodiscard]] Place find(int base, const std::string& path, bool follows) const;
  [[nodiscard]] Place child_of(const Place& folder, const std::string& name) const;
  // What the script calls the folder at a real path.
  [[nodiscard]] std::string name_of(std::string path) const;

  [[nodiscard]] bool alters(const std::string& folder_name) const;
  // Each entry's name, with its status.
  [[nodiscard]] std::map<std::string, Status> list(const Place& folder) const;

  // Where the copy of a real file is, and the empty entry that carries a real one's new mode and times.
  [[nodiscard]] std::string copy_of(const Status& real) const;
  [[nodiscard]] std::string attributes_of(const Status& real) const;
  // The status of that empty entry, if there is one.
  [[nodiscard]] std::optional<Status> new_attributes_of(const Status& real) const;
  // The entry whose mode says what the script may do with some content.
  [[nodiscard]] std::string mode_holder(const std::string& content, const Status& status) const;

  // The rest are for Changes, under its lock.

  // Where an entry for the place goes in the tree. The folders on the way there are made.
  [[nodiscard]] std::string slot_for(const Place& place) const;
  // Puts a folder in the tree that stands over a real one.
  void stand_over(const std::string& name, const std::string& real) const;
  void make_alias(const std::string& slot, const std::string& real) const;
  // From now on the real entry beneath the place does not show.
  void hide(const Place& place) const;
  void note_change(const std::string& name) const;
  void note_move(const std::string& from, const std::string& to) const;

 private:
  [[nodiscard]] Place start_of(std::string& path) const;
  [[nodiscard]] Place filled(Place place, const std::string& content) const;
  [[nodiscard]] bool may_have_changed(std::string_view part) const;
  [[nodiscard]] bool is_known_to_have_no_links(std::string_view folder) const;
  void make_way_to(const std::string& folder_name) const;

  const Store& store_;
  // The hashes of real folders whose paths have no links. Importing torch looks into the same few 60,000 times.
  mutable std::array<std::atomic<std::size_t>, 4096> plain_folders_{};
};

}  // namespace steptime::guard
