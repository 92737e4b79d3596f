#include "estimator/process/scratch.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/utsname.h>

#include <cstring>

#include "guard/downloads.h"
#include "steptime/error.h"
#include "steptime/files.h"

namespace steptime {
namespace fs = std::filesystem;
namespace {

// A temporary folder that machines share may not share its locks.
fs::path lock_in(const fs::path& folder) {
  utsname machine{};
  ::uname(&machine);
  return folder / fmt::format("in-use-on-{}", machine.nodename);
}

bool is_own_folder(const fs::path& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == ::getuid();
}

fs::path new_scratch_folder(const std::string& shared_name) {
  remove_abandoned_scratch();
  std::string path =
      fs::absolute(fs::temp_directory_path() / ("steptime-" + (shared_name.empty() ? "XXXXXX" : shared_name)));
  const bool is_there = shared_name.empty() ? ::mkdtemp(path.data()) != nullptr
                                            : ::mkdir(path.c_str(), S_IRWXU) == 0 || is_own_folder(path);
  if (!is_there)
    throw InputError(fmt::format("cannot create {}: {}; TMPDIR names another place", path, std::strerror(errno)));
  return fs::canonical(path);
}

void remove_if_unused(const fs::path& folder, const Descriptor& lock) {
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return;
  guard::keep_downloads(folder);
  guard::remove_segments(folder);
  guard::remove_tree(folder);
}

}  // namespace

Scratch::Scratch(const std::string& shared_name) : path_(new_scratch_folder(shared_name)), in_use_(mark_in_use()) {}

Scratch::~Scratch() { remove_if_unused(path_, in_use_); }

Descriptor Scratch::take_turn() const {
  Descriptor folder(::open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  ::flock(folder.get(), LOCK_EX);
  return folder;
}

// The lock gets its name once it is held, or the folder could be taken for an abandoned one.
Descriptor Scratch::mark_in_use() const {
  const Descriptor turn = take_turn();
  const fs::path file = fs::exists(lock_in(path_)) ? lock_in(path_) : path_ / "lock";
  Descriptor lock(::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (::flock(lock.get(), LOCK_SH) == 0) fs::rename(file, lock_in(path_));
  return lock;
}

void Scratch::rethrow_input_error() const {
  if (const fs::path message = path_ / "input-error"; fs::exists(message)) throw InputError(read_text(message));
}

void remove_abandoned_scratch() {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(fs::temp_directory_path(ignored), ignored)) {
    if (!entry.path().filename().string().starts_with("steptime-") || !is_own_folder(entry)) continue;
    if (const Descriptor lock(::open(lock_in(entry).c_str(), O_RDWR | O_CLOEXEC)); lock)
      remove_if_unused(fs::canonical(entry, ignored), lock);
  }
}

}  // namespace steptime
