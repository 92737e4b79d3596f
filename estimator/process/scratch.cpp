#include "estimator/process/scratch.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/utsname.h>

#include <cstring>

#include "steptime/error.h"
#include "steptime/files.h"
#include "tracer/file_guard/records.h"

namespace steptime {
namespace fs = std::filesystem;
namespace {

// A temporary folder that machines share may not share its locks.
fs::path lock_in(const fs::path& folder) {
  utsname machine{};
  ::uname(&machine);
  return folder / fmt::format("in-use-on-{}", machine.nodename);
}

fs::path new_scratch_folder() {
  remove_abandoned_scratch();
  std::string pattern = fs::absolute(fs::temp_directory_path() / "steptime-XXXXXX");
  if (::mkdtemp(pattern.data()) == nullptr)
    throw InputError(fmt::format("cannot create {}: {}", pattern, std::strerror(errno)));
  return fs::canonical(pattern);
}

void remove_scratch(const fs::path& folder) {
  file_guard::Records(folder / guard_folder).remove();
  std::error_code ignored;
  fs::remove_all(folder, ignored);
}

}  // namespace

// The lock gets its name once it is held.
Scratch::Scratch()
    : path_(new_scratch_folder()), lock_(::open((path_ / "lock").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600)) {
  if (::flock(lock_.get(), LOCK_EX) == 0) fs::rename(path_ / "lock", lock_in(path_));
}

Scratch::~Scratch() { remove_scratch(path_); }

void Scratch::rethrow_input_error() const {
  if (const fs::path message = path_ / "input-error"; fs::exists(message)) throw InputError(read_text(message));
}

void remove_abandoned_scratch() {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(fs::temp_directory_path(ignored), ignored)) {
    struct stat status{};
    if (!entry.path().filename().string().starts_with("steptime-") || ::lstat(entry.path().c_str(), &status) != 0 ||
        !S_ISDIR(status.st_mode) || status.st_uid != ::getuid())
      continue;
    const Descriptor lock(::open(lock_in(entry).c_str(), O_WRONLY | O_CLOEXEC));
    if (lock && ::flock(lock.get(), LOCK_EX | LOCK_NB) == 0) remove_scratch(fs::canonical(entry, ignored));
  }
}

}  // namespace steptime
