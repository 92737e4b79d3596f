#include "tracer/file_guard/view.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>

namespace steptime::file_guard {
namespace {

// Links with these targets are the guard's own.
constexpr std::string_view gone = "\x01gone";
constexpr std::string_view alias_for = "\x01 ";
constexpr int most_links = 40;

Place real_place(const std::string& path) { return {.name = path, .beneath = path, .entry = path, .content = path}; }

std::string content_of(const std::string& entry) {
  const std::string target = target_of(entry);
  if (target == gone) return "";
  return target.starts_with(alias_for) ? target.substr(alias_for.size()) : entry;
}

// The first part comes last.
void push_parts(std::vector<std::string>& parts, const std::string& path) {
  const auto before = static_cast<std::ptrdiff_t>(parts.size());
  for (const auto& part : std::filesystem::path(path).relative_path()) {
    if (!part.empty() && part != ".") parts.insert(parts.begin() + before, part);
  }
}

// A link in /proc to a standard stream, or to something that has no path.
bool is_stream(const std::string& link, const std::string& target) {
  return link.starts_with("/proc/") && (link.ends_with("/fd/0") || link.ends_with("/fd/1") || link.ends_with("/fd/2") ||
                                        target.ends_with(']') || target.ends_with(" (deleted)"));
}

}  // namespace

// The memory is never unmapped, as other threads may still be in a call when the guard ends.
View::View(const Records& records)
    : records_(records),
      shared_(static_cast<Shared*>(
          ::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {
  if (shared_ == MAP_FAILED) fail(errno);
}

std::atomic<bool>& View::may_have_slot(const std::string& name) const {
  return shared_->names[std::hash<std::string>()(name) % filter_size];
}

Place View::child_of(const Place& folder, const std::string& name) const {
  if (folder.content.empty()) fail(ENOENT);
  Place place = real_place(joined(folder.content, name));
  place.name = joined(folder.name, name);
  if (may_have_slot(name) && !records_.holds(folder.content)) {
    if (std::string slot = joined(records_.overlay_of(folder.content), name); status_of(slot)) place.entry = slot;
  }
  place.is_plain = folder.is_plain && !records_.holds(place.entry);
  if (records_.holds(place.entry)) place.content = content_of(place.entry);
  return place;
}

Place View::find(int base, const std::string& path, bool follows) const {
  if (path.empty()) fail(ENOENT);
  std::string start = "/";
  if (path[0] != '/') start = base == AT_FDCWD ? std::filesystem::current_path().string() : path_of(base);
  std::vector<Place> trail{real_place(start)};
  std::vector<std::string> parts;
  push_parts(parts, path);
  bool is_plain = true;
  for (int links = 0; !parts.empty();) {
    const std::string part = std::move(parts.back());
    parts.pop_back();
    if (part == "..") {
      if (trail.size() == 1) trail.insert(trail.begin(), real_place(folder_of(trail[0].content)));
      trail.pop_back();
      continue;
    }
    Place place = child_of(trail.back(), part);
    is_plain = is_plain && place.is_plain;
    const auto status = place.status();
    if (!status && !parts.empty()) fail(ENOENT);
    const std::string target = status && S_ISLNK(status->st_mode) ? target_of(place.content) : "";
    if (target.empty() || (parts.empty() && (!follows || is_stream(place.content, target)))) {
      trail.push_back(std::move(place));
      continue;
    }
    if (++links > most_links) fail(ELOOP);
    push_parts(parts, target);
    if (target[0] == '/') trail = {real_place("/")};
  }
  trail.back().is_plain = is_plain;
  return trail.back();
}

bool View::alters(const std::string& folder) const {
  return records_.holds(folder) || is_folder(records_.overlay_of(folder));
}

std::map<std::string, std::string> View::list(const std::string& folder) const {
  std::map<std::string, std::string> entries;
  for (const std::string& name : names_in(folder)) entries[name] = joined(folder, name);
  if (!alters(folder)) return entries;
  const std::string slots = records_.holds(folder) ? folder : records_.overlay_of(folder);
  for (const std::string& name : names_in(slots)) entries[name] = content_of(joined(slots, name));
  std::erase_if(entries, [](const auto& entry) { return entry.second.empty(); });
  return entries;
}

std::string View::slot_for(const Place& place) const {
  if (place.content.empty()) ::unlink(place.entry.c_str());
  if (records_.holds(place.entry)) return place.entry;
  const std::string overlay = records_.overlay_of(folder_of(place.beneath));
  if (::mkdir(overlay.c_str(), 0700) != 0 && errno != EEXIST) fail(errno);
  const std::string name = place.beneath.substr(place.beneath.rfind('/') + 1);
  shared_->has_slots = may_have_slot(name) = true;
  return joined(overlay, name);
}

void View::hide(const Place& place) const {
  checked(::symlink(std::string(gone).c_str(), slot_for(place).c_str()));
  records_.withhold(place.name);
}

void View::make_alias(const std::string& slot, const std::string& real) const {
  checked(::symlink((std::string(alias_for) + real).c_str(), slot.c_str()));
  if (is_folder(real)) records_.mark(real, Mark::aliased);
}

}  // namespace steptime::file_guard
