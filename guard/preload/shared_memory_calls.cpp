// POSIX shared memory. Its segments are files in /dev/shm, and those that were there before are guarded like any file.
// New ones are real, since DataLoaders pass their batches through them, and are removed when the run is over.
#include <unistd.h>

#include "guard/preload/interposing.h"

namespace steptime::guard {
namespace {

std::string segment_path(const char* name) { return joined(segments_folder, last_part_of(name)); }

// Whether the tree made the segment. With `creates`, a free name becomes the tree's.
bool is_own_segment(const char* name, bool creates) {
  const auto is_own = [&](const Guard& guard) {
    const ChangeLock lock(guard.store);
    const std::string path = segment_path(name), mark = guard.store.mark_of_segment(last_part_of(name));
    if (status_of(mark)) return 1;
    if (!creates || status_of(path) || guard.view.find(AT_FDCWD, path, false).exists()) return 0;
    checked(::symlink(path.c_str(), mark.c_str()));
    return 1;
  };
  return either([] { return 1; }, is_own) == 1;
}

}  // namespace

INTERPOSE(int, shm_open, (const char* name, int flags, mode_t mode)) {
  if (is_own_segment(name, (flags & O_CREAT) != 0)) return REAL(shm_open)(name, flags, mode);
  return guarded_openat(AT_FDCWD, segment_path(name).c_str(), flags | O_NOFOLLOW | O_CLOEXEC, mode);
}

INTERPOSE(int, shm_unlink, (const char* name)) {
  if (!is_own_segment(name, false)) return guarded_unlinkat(AT_FDCWD, segment_path(name).c_str(), 0);
  return either([&] { return REAL(shm_unlink)(name); },
                [&](const Guard& guard) {
                  const ChangeLock lock(guard.store);
                  checked(REAL(shm_unlink)(name));
                  return ::unlink(guard.store.mark_of_segment(last_part_of(name)).c_str());
                });
}

}  // namespace steptime::guard
