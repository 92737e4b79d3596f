#include "guard/view.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "tracer/format/descriptor.h"
#include "tracer/format/text.h"

namespace steptime::guard {
namespace {

// The guard's own entries in the tree, and the targets of its aliases, begin with a character that no script uses.
constexpr char own_mark = '\x01';
constexpr const char* real_folder_link = "/\x01real";
constexpr const char* gone_folder = "/\x01gone";
constexpr int most_links = 40;  // as in Linux

// It fails, with ELOOP, where the path has a symbolic link.
Descriptor open_without_links(int base, const char* path) {
  constexpr long openat2 = 437;  // Linux 5.6, on every architecture
  constexpr std::uint64_t resolve_no_symlinks = 4;
  const std::array<std::uint64_t, 3> how{O_PATH | O_CLOEXEC, 0, resolve_no_symlinks};
  return Descriptor(static_cast<int>(::syscall(openat2, base, path, how.data(), sizeof(how))));
}

// The first part comes last.
void push_parts(std::vector<std::string>& parts, const std::string& path) {
  std::vector<std::string_view> more = split(path, '/');
  std::erase(more, "");
  parts.insert(parts.end(), more.rbegin(), more.rend());
}

// Such a link leads to the open file itself, whatever its text says.
bool is_descriptor_link(const std::string& link) {
  return link.starts_with("/proc/") && (folder_of(link).ends_with("/fd") || folder_of(link).ends_with("/ns"));
}

std::string inode_name(const Status& status) {
  return std::to_string(status.st_dev) + '-' + std::to_string(status.st_ino);
}

}  // namespace

bool View::may_have_changed(std::string_view part) const {
  return store_.shared().names.may_hold(std::hash<std::string_view>()(part));
}

void View::note_change(const std::string& name) const {
  store_.shared().names.add(std::hash<std::string_view>()(last_part_of(name)));
}

bool View::is_known_to_have_no_links(std::string_view folder) const {
  const std::size_t hash = std::hash<std::string_view>()(folder);
  std::atomic<std::size_t>& known = plain_folders_[hash % plain_folders_.size()];
  if (known == hash) return true;
  // Where the script really changes things, a folder may yet become a link.
  const std::string path(folder);
  if (store_.lets_through(path) || !open_without_links(AT_FDCWD, path.c_str())) return false;
  known = hash;
  return true;
}

bool View::is_untouched(int base, const char* path, bool follows) const {
  const auto has_changed_part = [&](std::string_view text) {
    return std::ranges::any_of(split(text, '/'), [&](std::string_view part) { return may_have_changed(part); });
  };
  if (store_.shared().has_copied_hard_link || has_changed_part(path)) return false;
  if (path[0] != '/' && has_changed_part(name_of(path_of(base)))) return false;
  const std::string_view text = path;
  const bool only_folder_matters = !follows && path[0] == '/' && !text.ends_with('/');
  if (only_folder_matters && is_known_to_have_no_links(text.substr(0, text.rfind('/') + 1))) return true;
  return open_without_links(base, path) || errno == ENOENT;
}

std::string View::name_of(std::string path) const {
  if (is_within(path, store_.tree())) return path == store_.tree() ? "/" : path.substr(store_.tree().size());
  if (!store_.shared().has_moved_folders) return path;
  const std::vector<std::string> moves = records_in(store_.in_overlay("moves"));
  for (std::size_t from = 0; from + 1 < moves.size(); from += 2) {
    if (is_within(path, moves[from])) path.replace(0, moves[from].size(), moves[from + 1]);
  }
  return path;
}

void View::note_move(const std::string& from, const std::string& to) const {
  append_records(store_.in_overlay("moves"), {from, to});
  store_.shared().has_moved_folders = true;
}

std::string View::copy_of(const Status& real) const { return store_.in_overlay("inodes/" + inode_name(real)); }

std::string View::attributes_of(const Status& real) const { return copy_of(real) + "-attributes"; }

std::optional<Status> View::new_attributes_of(const Status& real) const {
  return store_.shared().inodes.may_hold(real.st_ino) ? status_of(attributes_of(real)) : std::nullopt;
}

std::string View::mode_holder(const std::string& content, const Status& status) const {
  const bool has_new_mode = new_attributes_of(status).value_or(status).st_mode != status.st_mode;
  return has_new_mode ? attributes_of(status) : content;
}

// With that content, or the copy of it, if it exists.
Place View::filled(Place place, const std::string& content) const {  // NOLINT(misc-no-recursion): once at most
  const auto status = status_of(content);
  if (!status) return place;
  place.content = content;
  place.status = *status;
  const bool may_be_copied =
      S_ISREG(status->st_mode) && store_.shared().inodes.may_hold(status->st_ino) && !store_.holds(content);
  return may_be_copied ? filled(std::move(place), copy_of(*status)) : place;
}

Place View::child_of(const Place& folder, const std::string& name) const {
  Place place{.name = joined(folder.name, name), .folder = folder.content};
  const bool is_in_new_folder = is_within(folder.content, store_.tree());
  if (is_in_new_folder || may_have_changed(name)) {
    const std::string slot = store_.tree() + place.name;
    if (const auto status = status_of(slot)) {
      std::string real = S_ISDIR(status->st_mode) ? target_of(slot + real_folder_link) : "";
      if (const std::string target = S_ISLNK(status->st_mode) ? target_of(slot) : ""; target.starts_with(own_mark))
        real = target.substr(1);
      return filled(std::move(place), real.empty() ? slot : real);
    }
    if (is_in_new_folder || status_of(joined(store_.tree() + folder.name + gone_folder, name))) return place;
  }
  return filled(std::move(place), joined(folder.content, name));
}

// The place from which to walk an absolute path, which loses the part that leads there. The scratch folder is hidden
// from its parent, so that `rm -rf /tmp/*` spares it; only its full path reaches it.
Place View::start_of(std::string& path) const {
  if (is_within(path, store_.tree())) path = name_of(path);
  const std::string start = store_.holds(path) ? store_.root() : "/";
  path.erase(0, start.size());
  return {.name = start, .folder = folder_of(start), .content = start, .status = status_of(start).value_or(Status())};
}

Place View::find(int base, const std::string& path, bool follows) const {
  if (path.empty()) fail(ENOENT);
  std::string whole = path[0] == '/' ? path : joined(name_of(path_of(base)), path);
  if (whole[0] != '/') fail(ENOTDIR);
  std::vector<Place> trail{start_of(whole)};
  std::vector<std::string> parts;
  push_parts(parts, whole);
  for (int links = 0; !parts.empty();) {
    if (!trail.back().is_folder()) fail(trail.back().exists() ? ENOTDIR : ENOENT);
    const std::string part = std::move(parts.back());
    parts.pop_back();
    if (part == ".." && trail.size() > 1) trail.pop_back();
    if (part == ".." || part == ".") continue;
    Place place = child_of(trail.back(), part);
    if (!place.exists() || !S_ISLNK(place.status.st_mode) || (parts.empty() && !follows)) {
      trail.push_back(std::move(place));
      continue;
    }
    if (++links > most_links) fail(ELOOP);
    std::string target = target_of(place.content);
    if (is_descriptor_link(place.content)) {
      checked(::stat(place.content.c_str(), &place.status));
      place.is_descriptor = true;
      if (!place.is_folder()) return place;
    }
    if (place.content.starts_with("/proc/")) target = name_of(target);
    if (target.starts_with('/')) trail = {start_of(target)};
    push_parts(parts, target);
  }
  return trail.back();
}

bool View::alters(const std::string& folder_name) const { return status_of(store_.tree() + folder_name).has_value(); }

std::map<std::string, Status> View::list(const Place& folder) const {
  std::vector<std::string> names = names_in(folder.content);
  if (!store_.holds(folder.content) && alters(folder.name))
    std::ranges::move(names_in(store_.tree() + folder.name), std::back_inserter(names));
  std::map<std::string, Status> entries;
  for (const std::string& name : names) {
    if (name[0] == own_mark) continue;
    if (const Place place = child_of(folder, name); place.exists()) entries[name] = place.status;
  }
  return entries;
}

void View::stand_over(const std::string& name, const std::string& real) const {
  const std::string draft = store_.new_draft();
  checked(::mkdir(draft.c_str(), S_IRWXU));
  checked(::mkdir((draft + gone_folder).c_str(), S_IRWXU));
  // The script's umask must not lock the guard out.
  for (const std::string& folder : {draft, draft + gone_folder}) checked(::chmod(folder.c_str(), S_IRWXU));
  checked(::symlink(real.c_str(), (draft + real_folder_link).c_str()));
  checked(::rename(draft.c_str(), (store_.tree() + name).c_str()));
}

void View::make_way_to(const std::string& folder_name) const {  // NOLINT(misc-no-recursion)
  if (alters(folder_name)) return;
  if (folder_name == "/") return stand_over("", "/");
  const std::string parent = folder_of(folder_name);
  make_way_to(parent);
  stand_over(folder_name, joined(target_of(store_.tree() + parent + real_folder_link), last_part_of(folder_name)));
}

std::string View::slot_for(const Place& place) const {
  make_way_to(folder_of(place.name));
  note_change(place.name);
  return store_.tree() + place.name;
}

void View::make_alias(const std::string& slot, const std::string& real) const {
  checked(::symlink((own_mark + real).c_str(), slot.c_str()));
}

void View::hide(const Place& place) const {
  if (is_within(place.folder, store_.tree()) || !status_of(place.beneath())) return;
  const std::string mark = joined(folder_of(slot_for(place)) + gone_folder, last_part_of(place.name));
  if (::symlink("gone", mark.c_str()) != 0 && errno != EEXIST) fail(errno);
}

}  // namespace steptime::guard
