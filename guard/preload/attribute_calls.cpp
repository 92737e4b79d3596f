// The functions that read or set an entry's status: its mode, owner, times and extended attributes.
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/time.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <utime.h>

#include "guard/preload/interposing.h"

namespace steptime::guard {
namespace {

bool follows_by(int flags) { return (flags & AT_SYMLINK_NOFOLLOW) == 0; }

// The mode and times that the script gave to a real entry, if it did.
std::optional<Status> new_attributes_of(dev_t device, ino_t inode) {
  std::optional<Status> found;
  either([] { return 0; },
         [&](const Guard& guard) {
           found = guard.view.new_attributes_of({.st_dev = device, .st_ino = inode});
           return 0;
         });
  return found;
}

// `set` takes the path of the entry to change. No path means the descriptor itself.
template <class Real, class Set>
int set_attribute(int base, const char* path, bool follows, const Real& real, const Set& set) {
  return either(real, [&](const Guard& guard) {
    const Place place =
        is_given(path) ? guard.view.find(base, path, follows) : guard.view.find(AT_FDCWD, descriptor_path(base), true);
    return set(guard.changes.attribute_holder(place).c_str(), follows || !is_given(path) ? 0 : AT_SYMLINK_NOFOLLOW);
  });
}

int set_times(int base, const char* path, const timeval* times, int flags);

}  // namespace

// glibc has fstatat only from 2.33 on.
INTERPOSE(int, fstatat, (int base, const char* path, Status* status, int flags)) {
  const auto status_by = [&](int how) {
    return look(base, path, follows_by(how), [&](const char* file) {
      return static_cast<int>(real_syscall(SYS_newfstatat, base, file, status, how));
    });
  };
  // Most entries are not links, and it is quicker to look without following.
  int result = status_by(flags | AT_SYMLINK_NOFOLLOW);
  if (result == 0 && S_ISLNK(status->st_mode) && follows_by(flags)) result = status_by(flags);
  if (const auto changed = result == 0 ? new_attributes_of(status->st_dev, status->st_ino) : std::nullopt) {
    status->st_mode = (status->st_mode & S_IFMT) | (changed->st_mode & ALLPERMS);
    status->st_atim = changed->st_atim;
    status->st_mtim = changed->st_mtim;
  }
  return result;
}
INTERPOSE(int, stat, (const char* path, Status* status)) { return guarded_fstatat(AT_FDCWD, path, status, 0); }
INTERPOSE(int, lstat, (const char* path, Status* status)) {
  return guarded_fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
INTERPOSE(int, fstat, (int file, Status* status)) {
  return guarded_fstatat(file == AT_FDCWD ? -1 : file, "", status, AT_EMPTY_PATH);
}
INTERPOSE(int, __fxstatat, (int, int base, const char* path, Status* status, int flags)) {
  return guarded_fstatat(base, path, status, flags);
}
INTERPOSE(int, __xstat, (int, const char* path, Status* status)) { return guarded_stat(path, status); }
INTERPOSE(int, __lxstat, (int, const char* path, Status* status)) { return guarded_lstat(path, status); }
INTERPOSE(int, __fxstat, (int, int file, Status* status)) { return guarded_fstat(file, status); }
ALSO_AS(fstatat, fstatat64);
ALSO_AS(stat, stat64);
ALSO_AS(lstat, lstat64);
ALSO_AS(fstat, fstat64);
ALSO_AS(__fxstatat, __fxstatat64);
ALSO_AS(__xstat, __xstat64);
ALSO_AS(__lxstat, __lxstat64);
ALSO_AS(__fxstat, __fxstat64);

INTERPOSE(int, statx, (int base, const char* path, int flags, unsigned mask, struct statx* status)) {
  const int result = look(base, path, follows_by(flags),
                          [&](const char* file) { return REAL(statx)(base, file, flags, mask, status); });
  if (result != 0) return result;
  if (const auto changed = new_attributes_of(makedev(status->stx_dev_major, status->stx_dev_minor), status->stx_ino)) {
    status->stx_mode = (status->stx_mode & S_IFMT) | (changed->st_mode & ALLPERMS);
    status->stx_atime = {.tv_sec = changed->st_atim.tv_sec, .tv_nsec = static_cast<unsigned>(changed->st_atim.tv_nsec)};
    status->stx_mtime = {.tv_sec = changed->st_mtim.tv_sec, .tv_nsec = static_cast<unsigned>(changed->st_mtim.tv_nsec)};
  }
  return 0;
}

INTERPOSE(int, faccessat, (int base, const char* path, int right, int flags)) {
  const auto real = [&](const char* file) { return REAL(faccessat)(base, file, right, flags); };
  if (!is_given(path)) return real(path);
  return either([&] { return real(path); },
                [&](const Guard& guard) {
                  if (guard.view.is_untouched(base, path, follows_by(flags))) return real(path);
                  const Place place = guard.view.find(base, path, follows_by(flags));
                  if (!place.exists()) fail(ENOENT);
                  if (std::string_view(path).ends_with('/') && !place.is_folder()) fail(ENOTDIR);
                  return real(guard.view.mode_holder(place.content, place.status).c_str());
                });
}
INTERPOSE(int, access, (const char* path, int right)) { return guarded_faccessat(AT_FDCWD, path, right, 0); }
INTERPOSE(int, euidaccess, (const char* path, int right)) {
  return guarded_faccessat(AT_FDCWD, path, right, AT_EACCESS);
}
ALSO_AS(euidaccess, eaccess);

// For the functions that only read, and whose first argument is a path.
#define LOOKS(result, symbol, follows, parameters, ...)                                                      \
  INTERPOSE(result, symbol, parameters) {                                                                    \
    return look(AT_FDCWD, path, follows, [&](const char* file) { return REAL(symbol)(file, __VA_ARGS__); }); \
  }
LOOKS(int, statvfs, true, (const char* path, void* status), status)
LOOKS(int, statfs, true, (const char* path, void* status), status)
LOOKS(long, pathconf, true, (const char* path, int setting), setting)
LOOKS(ssize_t, listxattr, true, (const char* path, char* names, size_t size), names, size)
LOOKS(ssize_t, llistxattr, false, (const char* path, char* names, size_t size), names, size)
LOOKS(ssize_t, getxattr, true, (const char* path, const char* name, void* value, size_t size), name, value, size)
LOOKS(ssize_t, lgetxattr, false, (const char* path, const char* name, void* value, size_t size), name, value, size)
ALSO_AS(statvfs, statvfs64);
ALSO_AS(statfs, statfs64);

INTERPOSE(int, fchmodat, (int base, const char* path, mode_t mode, int flags)) {
  return set_attribute(
      base, path, follows_by(flags), [&] { return REAL(fchmodat)(base, path, mode, flags); },
      [&](const char* holder, int how) { return REAL(fchmodat)(AT_FDCWD, holder, mode, how); });
}
INTERPOSE(int, chmod, (const char* path, mode_t mode)) { return guarded_fchmodat(AT_FDCWD, path, mode, 0); }
INTERPOSE(int, lchmod, (const char* path, mode_t mode)) {
  return guarded_fchmodat(AT_FDCWD, path, mode, AT_SYMLINK_NOFOLLOW);
}
INTERPOSE(int, fchmod, (int file, mode_t mode)) { return guarded_chmod(descriptor_path(file).c_str(), mode); }

INTERPOSE(int, fchownat, (int base, const char* path, uid_t user, gid_t group, int flags)) {
  return set_attribute(
      base, path, follows_by(flags), [&] { return REAL(fchownat)(base, path, user, group, flags); },
      [&](const char* holder, int how) { return REAL(fchownat)(AT_FDCWD, holder, user, group, how); });
}
INTERPOSE(int, chown, (const char* path, uid_t user, gid_t group)) {
  return guarded_fchownat(AT_FDCWD, path, user, group, 0);
}
INTERPOSE(int, lchown, (const char* path, uid_t user, gid_t group)) {
  return guarded_fchownat(AT_FDCWD, path, user, group, AT_SYMLINK_NOFOLLOW);
}
INTERPOSE(int, fchown, (int file, uid_t user, gid_t group)) {
  return guarded_fchownat(file, "", user, group, AT_EMPTY_PATH);
}

INTERPOSE(int, utimensat, (int base, const char* path, const timespec* times, int flags)) {
  return set_attribute(
      base, path, follows_by(flags),
      [&] { return static_cast<int>(real_syscall(SYS_utimensat, base, path, times, flags)); },
      [&](const char* holder, int how) { return REAL(utimensat)(AT_FDCWD, holder, times, how); });
}
INTERPOSE(int, futimens, (int file, const timespec* times)) { return guarded_utimensat(file, nullptr, times, 0); }
INTERPOSE(int, futimesat, (int base, const char* path, const timeval* times)) {
  return set_times(base, path, times, 0);
}
INTERPOSE(int, futimes, (int file, const timeval* times)) { return set_times(file, nullptr, times, 0); }
INTERPOSE(int, utimes, (const char* path, const timeval* times)) { return set_times(AT_FDCWD, path, times, 0); }
INTERPOSE(int, lutimes, (const char* path, const timeval* times)) {
  return set_times(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
}
INTERPOSE(int, utime, (const char* path, const utimbuf* times)) {
  if (times == nullptr) return guarded_utimes(path, nullptr);
  const std::array<timeval, 2> both{{{times->actime, 0}, {times->modtime, 0}}};
  return guarded_utimes(path, both.data());
}

// For the functions that change extended attributes, and whose first argument is a path.
#define SETS(symbol, follows, parameters, ...)                                       \
  INTERPOSE(int, symbol, parameters) {                                               \
    return set_attribute(                                                            \
        AT_FDCWD, path, follows, [&] { return REAL(symbol)(path, __VA_ARGS__); },    \
        [&](const char* holder, int) { return REAL(symbol)(holder, __VA_ARGS__); }); \
  }
SETS(setxattr, true, (const char* path, const char* name, const void* value, size_t size, int flags), name, value, size,
     flags)
SETS(lsetxattr, false, (const char* path, const char* name, const void* value, size_t size, int flags), name, value,
     size, flags)
SETS(removexattr, true, (const char* path, const char* name), name)
SETS(lremovexattr, false, (const char* path, const char* name), name)
INTERPOSE(int, fsetxattr, (int file, const char* name, const void* value, size_t size, int flags)) {
  return guarded_setxattr(descriptor_path(file).c_str(), name, value, size, flags);
}
INTERPOSE(int, fremovexattr, (int file, const char* name)) {
  return guarded_removexattr(descriptor_path(file).c_str(), name);
}

namespace {

int set_times(int base, const char* path, const timeval* times, int flags) {
  if (times == nullptr) return guarded_utimensat(base, path, nullptr, flags);
  const std::array<timespec, 2> finer{
      {{times[0].tv_sec, times[0].tv_usec * 1000}, {times[1].tv_sec, times[1].tv_usec * 1000}}};
  return guarded_utimensat(base, path, finer.data(), flags);
}

}  // namespace
}  // namespace steptime::guard
