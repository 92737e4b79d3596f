#include "guard/downloads.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

namespace steptime::guard {
namespace {

// Three records for each entry: its name, where it was set aside, and its version then.
constexpr const char* journal = "/overlay/downloads";

std::string version_of(const Status& file) {
  return std::to_string(file.st_size) + ' ' + std::to_string(file.st_mtim.tv_sec) + ' ' +
         std::to_string(file.st_mtim.tv_nsec);
}

void keep_file(const std::string& aside, const Status& status, const std::string& name) {
  if (::link(aside.c_str(), name.c_str()) == 0 || errno == EEXIST) return;
  // It is on another file system, where it must not have its name until it is whole.
  const std::string draft = name + '.' + std::to_string(::getpid()) + ".incomplete";
  try {
    copy_bytes(aside, draft);
    copy_attributes(status, draft);
    if (!status_of(name)) checked(::rename(draft.c_str(), name.c_str()));
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): it will be downloaded again
  }
  ::unlink(draft.c_str());
}

}  // namespace

void set_download_aside(const Store& store, const View& view, const Place& download) {  // NOLINT(misc-no-recursion)
  if (!is_within(download.content, store.tree())) return;
  if (download.is_folder()) {
    for (const auto& [name, status] : view.list(download))
      set_download_aside(store, view, view.child_of(download, name));
    return;
  }
  // Files' clocks tick slowly. With its time set back by a second, any later write shows.
  Status status = download.status;
  status.st_mtim.tv_sec -= 1;
  const std::array times{status.st_atim, status.st_mtim};
  checked(::utimensat(AT_FDCWD, download.content.c_str(), times.data(), AT_SYMLINK_NOFOLLOW));
  const std::string aside = store.new_draft();
  checked(::link(download.content.c_str(), aside.c_str()));
  append_records(store.root() + journal, {download.name, aside, version_of(status)});
}

void keep_downloads(const std::string& store_root) {
  namespace fs = std::filesystem;
  const std::vector<std::string> records = records_in(store_root + journal);
  for (const bool links : {false, true}) {  // a link needs its target
    for (std::size_t first = 0; first + 2 < records.size(); first += 3) {
      const std::string &name = records[first], &aside = records[first + 1];
      const auto status = status_of(aside);
      if (!status || version_of(*status) != records[first + 2] || S_ISLNK(status->st_mode) != links) continue;
      std::error_code ignored;
      fs::create_directories(folder_of(name), ignored);
      if (!links) {
        keep_file(aside, *status, name);
      } else if (fs::exists(fs::path(folder_of(name)) / target_of(aside), ignored)) {
        fs::create_symlink(target_of(aside), name, ignored);
      }
    }
  }
}

}  // namespace steptime::guard
