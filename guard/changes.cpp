#include "guard/changes.h"

#include <unistd.h>

#include <algorithm>

#include "tracer/format/descriptor.h"

namespace steptime::guard {
namespace {

constexpr blkcnt_t most_blocks_copied_at_once = (64 << 20) / 512;

void require_existing(const Place& place) {
  if (!place.exists()) fail(ENOENT);
}

bool reads_only(int descriptor) { return (::fcntl(descriptor, F_GETFL) & (O_ACCMODE | O_PATH)) == O_RDONLY; }

// Makes this process's readers of a real file read its copy, from the same positions.
void repoint_readers(const Status& real, const std::string& copy) {
  for (const std::string& number : names_in("/proc/self/fd")) {
    const int descriptor = std::stoi(number);
    Status status{};
    if (::fstat(descriptor, &status) != 0 || !is_same_file(status, real) || !reads_only(descriptor)) continue;
    const int access = Changes::awaits_copy(descriptor) ? O_RDWR : O_RDONLY;
    const Descriptor fresh(checked(::open(copy.c_str(), access | O_CLOEXEC)));
    ::lseek(fresh.get(), ::lseek(descriptor, 0, SEEK_CUR), SEEK_SET);
    checked(::dup3(fresh.get(), descriptor, (::fcntl(descriptor, F_GETFD) & FD_CLOEXEC) != 0 ? O_CLOEXEC : 0));
  }
}

}  // namespace

// Whether its content can be changed as it stands.
bool Changes::is_own(const Place& place) const {
  const std::string path = place.is_descriptor ? target_of(place.content) : place.content;
  return !path.starts_with('/') || store_.holds(path) || store_.lets_through(path) ||
         (place.is_descriptor && place.status.st_nlink == 0);
}

bool Changes::is_kept_folder(const std::string& name) const {
  return name == store_.settings().cache || std::ranges::count(store_.settings().kept, name) > 0;
}

void Changes::check_right(const std::string& content, int right) const {
  const std::string holder = view_.mode_holder(content, status_of(content).value_or(Status()));
  checked(::faccessat(AT_FDCWD, holder.c_str(), right, AT_EACCESS));
}

std::string Changes::own_attributes(const Status& status) const {
  const ChangeLock lock(store_);
  std::string holder = view_.attributes_of(status);
  if (view_.new_attributes_of(status)) return holder;
  checked(S_ISDIR(status.st_mode) ? ::mkdir(holder.c_str(), S_IRWXU) : ::mknod(holder.c_str(), S_IFREG | S_IRWXU, 0));
  copy_attributes(status, holder);
  store_.shared().inodes.add(status.st_ino);
  return holder;
}

std::string Changes::attribute_holder(const Place& place) const {
  require_existing(place);
  if (is_own(place)) return place.content;
  if (place.is_descriptor && status_of(view_.copy_of(place.status))) return view_.copy_of(place.status);
  view_.note_change(place.is_descriptor ? view_.name_of(target_of(place.content)) : place.name);
  return own_attributes(place.status);
}

std::string Changes::own_copy(const Place& file, bool keeps_bytes) const {
  if (is_own(file)) return file.content;
  const ChangeLock lock(store_);
  std::string copy = view_.copy_of(file.status);
  if (!status_of(copy)) {
    const std::string draft = store_.new_draft();
    checked(::mknod(draft.c_str(), S_IFREG | S_IRWXU, 0));
    if (keeps_bytes) copy_bytes(file.content, draft);
    Status attributes = view_.new_attributes_of(file.status).value_or(file.status);
    if (file.status.st_uid != ::geteuid()) attributes.st_mode |= S_IRUSR | S_IWUSR;  // the copy has another owner
    copy_attributes(attributes, draft);
    checked(::rename(draft.c_str(), copy.c_str()));
    const std::string name = file.is_descriptor ? view_.name_of(target_of(file.content)) : file.name;
    store_.shared().inodes.add(file.status.st_ino);
    view_.note_change(name);
    view_.note_change(file.content);  // its real name may still be in use beside an alias
    if (file.status.st_nlink > 1) store_.shared().has_copied_hard_link = true;
    store_.note(HeldBack::file, name);
  }
  repoint_readers(file.status, copy);
  return copy;
}

bool Changes::awaits_copy(int descriptor) {
  const int flags = ::fcntl(descriptor, F_GETFL);
  return flags >= 0 && (flags & (O_ACCMODE | awaits_copy_flag)) == awaits_copy_flag;
}

void Changes::copy_awaited(int descriptor) const {
  std::ignore = own_copy(view_.find(AT_FDCWD, "/proc/self/fd/" + std::to_string(descriptor), true), true);
}

int Changes::open(int base, const std::string& path, int flags, mode_t mode) const {
  const bool creates = (flags & O_CREAT) != 0;
  const bool is_exclusive = creates && (flags & O_EXCL) != 0;
  if (creates && path.ends_with('/')) fail(EISDIR);
  Place place;
  {
    const ChangeLock lock(store_);
    place = view_.find(base, path, (flags & O_NOFOLLOW) == 0 && !is_exclusive);
    if (creates && (is_exclusive || !place.exists())) return checked(::open(room_for(place).c_str(), flags, mode));
    require_existing(place);
    if (path.ends_with('/') && !place.is_folder()) fail(ENOTDIR);
    if (S_ISREG(place.status.st_mode)) return open_existing(place, flags & ~O_CREAT);
  }
  if (S_ISBLK(place.status.st_mode)) fail(EROFS);
  if (S_ISFIFO(place.status.st_mode) && (flags & O_ACCMODE) != O_RDONLY && !is_own(place))
    fail(EACCES);  // it leads outside
  if ((flags & O_TMPFILE) == O_TMPFILE && place.is_folder() && !is_own(place) && !is_kept_folder(place.content))
    place.content = store_.in_overlay("drafts");
  return checked(::open(place.content.c_str(), flags, mode));  // without the lock, since a pipe may block
}

int Changes::open_existing(const Place& file, int flags) const {
  if (is_own(file) || (flags & (O_ACCMODE | O_TRUNC)) == O_RDONLY) return checked(::open(file.content.c_str(), flags));
  if (file.is_descriptor) {
    // Such as /dev/stdout, where the user sent steptime's output to a file.
    const int descriptor = std::stoi(last_part_of(file.content));
    Status status{};
    if (::fstat(descriptor, &status) == 0 && is_same_file(status, file.status) && !reads_only(descriptor))
      return checked(::fcntl(descriptor, (flags & O_CLOEXEC) != 0 ? F_DUPFD_CLOEXEC : F_DUPFD, 0));
  }
  check_right(file.content, W_OK);
  const bool may_only_read = (flags & (O_ACCMODE | O_TRUNC | O_APPEND)) == O_RDWR;
  if (may_only_read && file.status.st_blocks > most_blocks_copied_at_once)
    return checked(::open(file.content.c_str(), (flags & ~O_ACCMODE) | awaits_copy_flag));
  return checked(::open(own_copy(file, (flags & O_TRUNC) == 0).c_str(), flags));
}

// What the kernel does for any change to a folder: it checks the right, and sets the time, which Python's imports
// watch.
void Changes::prepare_change_of(const Place& place) const {
  check_right(place.folder, W_OK | X_OK);
  if (store_.holds(place.folder)) return;
  const std::string holder = own_attributes(status_of(place.folder).value_or(Status()));
  checked(::utimensat(AT_FDCWD, holder.c_str(), nullptr, 0));
  store_.note(HeldBack::file, place.name);
}

std::string Changes::room_for(const Place& place) const {
  if (place.exists()) fail(EEXIST);
  if (store_.lets_through(place.beneath())) return place.beneath();
  prepare_change_of(place);
  if (names_written != nullptr) names_written->push_back(place.name);
  return view_.slot_for(place);
}

void Changes::make_folder(const Place& place, mode_t mode) const {
  if (place.exists()) fail(EEXIST);
  if (store_.lets_through(place.beneath())) return void(checked(::mkdir(place.beneath().c_str(), mode)));
  prepare_change_of(place);
  const std::string slot = view_.slot_for(place);
  // A kept folder is always on the real disk, even while the script believes that it is not.
  if (is_kept_folder(place.name)) return view_.stand_over(place.name, place.name);
  checked(::mkdir(slot.c_str(), mode));
}

void Changes::make_hard_link(const Place& source, const Place& place) const {
  if (place.exists()) fail(EEXIST);
  if (source.is_folder()) fail(EPERM);
  const bool lasts = store_.lets_through(place.beneath());
  const bool source_lasts = !store_.holds(source.content) && is_own(source);
  const std::string room = room_for(place);
  if (source.is_descriptor && is_own(source)) {
    checked(::linkat(AT_FDCWD, source.content.c_str(), AT_FDCWD, room.c_str(), AT_SYMLINK_FOLLOW));
  } else if (lasts != source_lasts) {  // a write through one name must not reach the other
    copy_bytes(source.content, room);
    copy_attributes(source.status, room);
  } else if (is_own(source)) {
    checked(::link(source.content.c_str(), room.c_str()));
  } else {
    view_.make_alias(room, source.is_descriptor ? target_of(source.content) : source.content);
  }
}

void Changes::check_removal(const Place& place, bool is_folder) const {
  require_existing(place);
  if (place.is_folder() != is_folder) fail(is_folder ? ENOTDIR : EISDIR);
  if (is_folder && !view_.list(place).empty()) fail(ENOTEMPTY);
}

void Changes::take_from_tree(const Place& place) const {
  const std::string slot = view_.slot_for(place);
  if (!status_of(slot) || ::remove(slot.c_str()) == 0) return;
  const std::string draft = store_.new_draft();  // it is a folder with the guard's own entries
  checked(::rename(slot.c_str(), draft.c_str()));
  remove_tree(draft);
}

void Changes::remove(const Place& place, bool is_folder) const {
  if (store_.lets_through(place.beneath()))
    return void(checked(::unlinkat(AT_FDCWD, place.beneath().c_str(), is_folder ? AT_REMOVEDIR : 0)));
  require_existing(place);
  check_right(place.folder, W_OK | X_OK);
  check_removal(place, is_folder);
  prepare_change_of(place);
  view_.hide(place);
  take_from_tree(place);
}

// Into or out of a kept folder.
void Changes::move_by_copying(const Place& source, const Place& destination) const {  // NOLINT(misc-no-recursion)
  if (source.is_folder()) {
    if (!destination.exists()) make_folder(destination, source.status.st_mode & ALLPERMS);
    const Place folder = view_.find(AT_FDCWD, destination.name, false);
    for (const auto& [name, status] : view_.list(source))
      move_by_copying(view_.child_of(source, name), view_.child_of(folder, name));
    return remove(source, true);
  }
  // The old file stays until the new one is whole.
  Place draft = destination;
  draft.name = joined(folder_of(destination.name), ".steptime-" + last_part_of(store_.new_draft()));
  draft.content.clear();
  const std::string room = room_for(draft);
  if (S_ISLNK(source.status.st_mode)) {
    checked(::symlink(target_of(source.content).c_str(), room.c_str()));
  } else {
    if (!S_ISREG(source.status.st_mode)) fail(EXDEV);
    copy_bytes(source.content, room);
    copy_attributes(source.status, room);
  }
  rename(view_.find(AT_FDCWD, draft.name, false), destination);
  remove(source, false);
}

void Changes::rename(const Place& source, const Place& destination) const {  // NOLINT(misc-no-recursion)
  const bool source_lasts = store_.lets_through(source.beneath());
  const bool lasts = store_.lets_through(destination.beneath());
  if (source_lasts && lasts) return void(checked(::rename(source.beneath().c_str(), destination.beneath().c_str())));
  require_existing(source);
  if (destination.exists() && is_same_file(source.status, destination.status)) return;
  if (is_within(destination.name, source.name)) fail(EINVAL);
  if (is_within(source.name, destination.name)) fail(ENOTEMPTY);
  for (const Place* place : {&source, &destination}) check_right(place->folder, W_OK | X_OK);
  if (destination.exists()) check_removal(destination, source.is_folder());
  const auto involves_kept_folder = [&](const std::string& kept) {
    return is_within(kept, source.name) || is_within(kept, destination.name);
  };
  if (source_lasts || lasts ||
      (source.is_folder() && std::ranges::any_of(store_.settings().kept, involves_kept_folder)))
    return move_by_copying(source, destination);

  for (const Place* place : {&source, &destination}) prepare_change_of(*place);
  const std::string from = view_.slot_for(source);
  if (!status_of(from)) {
    if (source.is_folder()) {
      view_.stand_over(source.name, source.content);
    } else {
      view_.make_alias(from, source.beneath());
    }
  }
  view_.hide(source);
  if (destination.is_folder()) take_from_tree(destination);
  const std::string to = view_.slot_for(destination);
  checked(::rename(from.c_str(), to.c_str()));
  const bool may_hold_real_folders = !store_.holds(source.content) || store_.shared().has_moved_folders;
  if (source.is_folder() && may_hold_real_folders) view_.note_move(source.name, destination.name);
  if (names_written != nullptr) names_written->push_back(destination.name);
}

}  // namespace steptime::guard
