// The functions that write through a descriptor. The guard steps in only once they have failed: to copy a large file
// that was opened for update (see Changes::awaits_copy), or to note that the scratch disk is full.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "guard/preload/interposing.h"

namespace steptime::guard {
namespace {

template <class Write>
auto written_by(int descriptor, const Write& write) {
  auto result = write();
  if (result >= 0) return result;
  int code = errno;
  if (const Guard* guard =
          code == EBADF || code == EINVAL || code == ENOSPC || code == EDQUOT ? active_guard() : nullptr) {
    const bool awaits_copy = [&] {
      const OwnCalls own_calls;
      if ((code == ENOSPC || code == EDQUOT) && guard->store.holds(target_of(descriptor_path(descriptor))))
        guard->store.shared().is_full = true;
      return Changes::awaits_copy(descriptor);
    }();
    if (awaits_copy) return make_writable(descriptor) ? write() : result;
  }
  errno = code;
  return result;
}

}  // namespace

bool make_writable(int descriptor) {
  const auto copy = [&](const Guard& guard) {
    if (Changes::awaits_copy(descriptor)) guard.changes.copy_awaited(descriptor);
    return 0;
  };
  return either([] { return 0; }, copy) == 0;
}

INTERPOSE(ssize_t, write, (int file, const void* bytes, size_t size)) {
  return written_by(file, [&] { return REAL(write)(file, bytes, size); });
}
INTERPOSE(ssize_t, pwrite, (int file, const void* bytes, size_t size, off_t at)) {
  return written_by(file, [&] { return REAL(pwrite)(file, bytes, size, at); });
}
INTERPOSE(ssize_t, writev, (int file, const iovec* parts, int count)) {
  return written_by(file, [&] { return REAL(writev)(file, parts, count); });
}
INTERPOSE(ssize_t, pwritev, (int file, const iovec* parts, int count, off_t at)) {
  return written_by(file, [&] { return REAL(pwritev)(file, parts, count, at); });
}
INTERPOSE(ssize_t, sendfile, (int file, int from, off_t* at, size_t size)) {
  return written_by(file, [&] { return REAL(sendfile)(file, from, at, size); });
}
INTERPOSE(ssize_t, copy_file_range, (int from, off_t* from_at, int file, off_t* at, size_t size, unsigned flags)) {
  return written_by(file, [&] { return REAL(copy_file_range)(from, from_at, file, at, size, flags); });
}
INTERPOSE(int, ftruncate, (int file, off_t length)) {
  return written_by(file, [&] { return REAL(ftruncate)(file, length); });
}
// A lock for writing needs a descriptor for writing, and SQLite takes one before it writes.
INTERPOSE(int, fcntl, (int file, int command, void* argument)) {
  const auto real = [&] { return REAL(fcntl)(file, command, argument); };
  const bool locks = command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW;
  return locks ? written_by(file, real) : real();
}
ALSO_AS(pwrite, pwrite64);
ALSO_AS(pwritev, pwritev64);
ALSO_AS(sendfile, sendfile64);
ALSO_AS(ftruncate, ftruncate64);
ALSO_AS(fcntl, fcntl64);

// A stream's writes are made inside glibc, where they cannot be tried again.
INTERPOSE(FILE*, fdopen, (int file, const char* mode)) {
  const bool writes = std::string_view(mode).find_first_of("wa+") != std::string_view::npos;
  return writes && !make_writable(file) ? nullptr : REAL(fdopen)(file, mode);
}

// numpy.memmap maps a data set for writing by default. A private mapping reads it in place, and copies only the pages
// that are written; other mappings of the file do not see those.
INTERPOSE(void*, mmap, (void* address, size_t size, int protection, int flags, int file, off_t at)) {
  void* const mapped = REAL(mmap)(address, size, protection, flags, file, at);
  if (mapped != MAP_FAILED || errno != EACCES || !Changes::awaits_copy(file)) return mapped;
  return REAL(mmap)(address, size, protection, (flags & ~MAP_TYPE) | MAP_PRIVATE | MAP_NORESERVE, file, at);
}
ALSO_AS(mmap, mmap64);

}  // namespace steptime::guard
