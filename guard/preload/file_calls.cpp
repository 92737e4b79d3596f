// The functions that open files, and that make, remove and rename entries.
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "guard/preload/interposing.h"
#include "tracer/format/descriptor.h"

namespace steptime::guard {
namespace {

// `change` takes the guard and the place of the entry itself, never of a link's target.
template <class Real, class Change>
int change_entry(int base, const char* path, const Real& real, const Change& change) {
  if (path == nullptr) return real();
  return either(real, [&](const Guard& guard) {
    const ChangeLock lock(guard.store);
    change(guard, guard.view.find(base, path, false));
    return 0;
  });
}

// Refuses "." and "..", and a closing slash on anything but a folder.
void check_spelling(std::string path, const Place& place, int code_for_dots) {
  if (path.ends_with('/') && place.exists() && !place.is_folder()) fail(ENOTDIR);
  path.erase(path.find_last_not_of('/') + 1);
  if (const std::string last = last_part_of(path); last.empty() || last == "." || last == "..") fail(code_for_dots);
}

int flags_of(std::string_view mode) {
  const auto has = [&](char letter) { return mode.substr(0, mode.find(',')).find(letter) != std::string_view::npos; };
  const int access = has('+') ? O_RDWR : has('r') ? O_RDONLY : O_WRONLY;
  return access | (has('w') ? O_CREAT | O_TRUNC : 0) | (has('a') ? O_CREAT | O_APPEND : 0) | (has('x') ? O_EXCL : 0) |
         (has('e') ? O_CLOEXEC : 0);
}

// Fills in the XXXXXX before the suffix until `make` finds the name free.
template <class Make>
int make_unique(char* pattern, int suffix, const Make& make) {
  constexpr std::string_view letters = "abcdefghijklmnopqrstuvwxyz0123456789", blanks = "XXXXXX";
  const std::size_t end = std::strlen(pattern) - suffix;
  errno = EINVAL;
  if (!std::string_view(pattern).substr(0, end).ends_with(blanks)) return -1;
  std::random_device random;
  while (true) {
    std::generate_n(pattern + end - blanks.size(), blanks.size(), [&] { return letters[random() % letters.size()]; });
    if (const int result = make(); result >= 0 || errno != EEXIST) return result;
  }
}

}  // namespace

// The mode is a variadic argument, which Linux passes like any other on 64-bit machines.
INTERPOSE(int, openat, (int base, const char* path, int flags, mode_t mode)) {
  const auto real = [&](const char* file) { return REAL(openat)(base, file, flags, mode); };
  const bool only_reads = (flags & (O_ACCMODE | O_CREAT | O_TRUNC)) == O_RDONLY || (flags & O_PATH) != 0;
  if (only_reads || !is_given(path)) return look(base, path, (flags & O_NOFOLLOW) == 0, real);
  return either([&] { return real(path); },
                [&](const Guard& guard) { return guard.changes.open(base, path, flags, mode); });
}
INTERPOSE(int, open, (const char* path, int flags, mode_t mode)) { return guarded_openat(AT_FDCWD, path, flags, mode); }
INTERPOSE(int, creat, (const char* path, mode_t mode)) {
  return guarded_open(path, O_WRONLY | O_CREAT | O_TRUNC, mode);
}
// Those that begin with __ are glibc's older or fortified forms.
INTERPOSE(int, __open_2, (const char* path, int flags)) { return guarded_open(path, flags, 0); }
INTERPOSE(int, __openat_2, (int base, const char* path, int flags)) { return guarded_openat(base, path, flags, 0); }
ALSO_AS(openat, openat64);
ALSO_AS(open, open64);
ALSO_AS(creat, creat64);
ALSO_AS(__open_2, __open64_2);
ALSO_AS(__openat_2, __openat64_2);

// glibc calls its own functions directly, so those that open or make files are written again over the guarded ones.
INTERPOSE(FILE*, fopen, (const char* path, const char* mode)) {
  if (active_guard() == nullptr) return REAL(fopen)(path, mode);
  const int descriptor = guarded_open(path, flags_of(mode), DEFFILEMODE);
  if (descriptor >= 0 && mode[0] == 'a') ::lseek(descriptor, 0, SEEK_END);
  return descriptor < 0 ? nullptr : guarded_fdopen(descriptor, mode);
}
INTERPOSE(FILE*, freopen, (const char* path, const char* mode, FILE* stream)) {
  if (active_guard() == nullptr) return REAL(freopen)(path, mode, stream);
  const std::string name = path != nullptr ? path : descriptor_path(::fileno(stream));
  const Descriptor file(guarded_open(name.c_str(), flags_of(mode), DEFFILEMODE));
  std::string again = mode;
  std::erase(again, 'x');
  if (!file || !make_writable(file.get())) return nullptr;
  // The stream takes the mode from a harmless file, and then the descriptor.
  if (REAL(freopen)("/dev/null", again.c_str(), stream) == nullptr) return nullptr;
  ::dup3(file.get(), ::fileno(stream), flags_of(mode) & O_CLOEXEC);
  return stream;
}
INTERPOSE(FILE*, tmpfile, ()) {
  if (active_guard() == nullptr) return REAL(tmpfile)();
  const int descriptor = guarded_open(P_tmpdir, O_TMPFILE | O_RDWR, S_IRUSR | S_IWUSR);
  return descriptor < 0 ? nullptr : guarded_fdopen(descriptor, "w+");
}
INTERPOSE(int, truncate, (const char* path, off_t length)) {
  const Descriptor file(guarded_open(path, O_WRONLY | O_CLOEXEC | (length == 0 ? O_TRUNC : 0), 0));
  return file ? ::ftruncate(file.get(), length) : -1;
}
INTERPOSE(int, mkostemps, (char* pattern, int suffix, int flags)) {
  const int exclusive = (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL;
  return make_unique(pattern, suffix, [&] { return guarded_open(pattern, exclusive, S_IRUSR | S_IWUSR); });
}
INTERPOSE(int, mkostemp, (char* pattern, int flags)) { return guarded_mkostemps(pattern, 0, flags); }
INTERPOSE(int, mkstemps, (char* pattern, int suffix)) { return guarded_mkostemps(pattern, suffix, 0); }
INTERPOSE(int, mkstemp, (char* pattern)) { return guarded_mkostemps(pattern, 0, 0); }
ALSO_AS(fopen, fopen64);
ALSO_AS(freopen, freopen64);
ALSO_AS(tmpfile, tmpfile64);
ALSO_AS(truncate, truncate64);
ALSO_AS(mkostemps, mkostemps64);
ALSO_AS(mkostemp, mkostemp64);
ALSO_AS(mkstemps, mkstemps64);
ALSO_AS(mkstemp, mkstemp64);

INTERPOSE(int, mkdirat, (int base, const char* path, mode_t mode)) {
  return change_entry(
      base, path, [&] { return REAL(mkdirat)(base, path, mode); },
      [&](const Guard& guard, const Place& place) { guard.changes.make_folder(place, mode); });
}
INTERPOSE(int, mkdir, (const char* path, mode_t mode)) { return guarded_mkdirat(AT_FDCWD, path, mode); }
INTERPOSE(char*, mkdtemp, (char* pattern)) {
  return make_unique(pattern, 0, [&] { return guarded_mkdir(pattern, S_IRWXU); }) == 0 ? pattern : nullptr;
}

INTERPOSE(int, mknodat, (int base, const char* path, mode_t mode, dev_t device)) {
  // glibc has this function only from 2.33 on.
  const auto real = [&](const char* file) {
    return static_cast<int>(real_syscall(SYS_mknodat, base, file, mode, device));
  };
  return change_entry(
      base, path, [&] { return real(path); },
      [&](const Guard& guard, const Place& place) { checked(real(guard.changes.room_for(place).c_str())); });
}
INTERPOSE(int, mknod, (const char* path, mode_t mode, dev_t device)) {
  return guarded_mknodat(AT_FDCWD, path, mode, device);
}
INTERPOSE(int, __xmknod, (int, const char* path, mode_t mode, const dev_t* device)) {
  return guarded_mknod(path, mode, *device);
}
INTERPOSE(int, mkfifoat, (int base, const char* path, mode_t mode)) {
  return guarded_mknodat(base, path, mode | S_IFIFO, 0);
}
INTERPOSE(int, mkfifo, (const char* path, mode_t mode)) { return guarded_mkfifoat(AT_FDCWD, path, mode); }

INTERPOSE(int, symlinkat, (const char* target, int base, const char* path)) {
  return change_entry(
      base, path, [&] { return REAL(symlinkat)(target, base, path); },
      [&](const Guard& guard, const Place& place) {
        checked(::symlink(target, guard.changes.room_for(place).c_str()));
      });
}
INTERPOSE(int, symlink, (const char* target, const char* path)) { return guarded_symlinkat(target, AT_FDCWD, path); }

// Here and in renameat2 the source is looked up first, as by the kernel, so that the same error comes first.
INTERPOSE(int, linkat, (int from_base, const char* from, int base, const char* path, int flags)) {
  return either([&] { return REAL(linkat)(from_base, from, base, path, flags); },
                [&](const Guard& guard) {
                  const ChangeLock lock(guard.store);
                  const Place source = is_given(from)
                                           ? guard.view.find(from_base, from, (flags & AT_SYMLINK_FOLLOW) != 0)
                                           : guard.view.find(AT_FDCWD, descriptor_path(from_base), true);
                  if (!source.exists()) fail(ENOENT);
                  guard.changes.make_hard_link(source, guard.view.find(base, path, false));
                  return 0;
                });
}
INTERPOSE(int, link, (const char* from, const char* path)) { return guarded_linkat(AT_FDCWD, from, AT_FDCWD, path, 0); }

INTERPOSE(int, unlinkat, (int base, const char* path, int flags)) {
  return change_entry(
      base, path, [&] { return REAL(unlinkat)(base, path, flags); },
      [&](const Guard& guard, const Place& place) {
        check_spelling(path, place, flags != 0 ? EINVAL : EISDIR);
        guard.changes.remove(place, flags != 0);
      });
}
INTERPOSE(int, unlink, (const char* path)) { return guarded_unlinkat(AT_FDCWD, path, 0); }
INTERPOSE(int, rmdir, (const char* path)) { return guarded_unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
INTERPOSE(int, remove, (const char* path)) {
  if (guarded_unlink(path) == 0) return 0;
  return errno == EISDIR ? guarded_rmdir(path) : -1;
}

INTERPOSE(int, renameat2, (int from_base, const char* from, int base, const char* path, unsigned flags)) {
  return change_entry(
      from_base, from, [&] { return REAL(renameat2)(from_base, from, base, path, flags); },
      [&](const Guard& guard, const Place& source) {
        if ((flags & ~RENAME_NOREPLACE) != 0) fail(EINVAL);  // as on a file system without exchanges
        const Place destination = guard.view.find(base, path, false);
        check_spelling(from, source, EBUSY);
        if (flags != 0 && source.exists() && destination.exists()) fail(EEXIST);
        check_spelling(path, source, EBUSY);
        guard.changes.rename(source, destination);
      });
}
INTERPOSE(int, renameat, (int from_base, const char* from, int base, const char* path)) {
  return guarded_renameat2(from_base, from, base, path, 0);
}
INTERPOSE(int, rename, (const char* from, const char* path)) {
  return guarded_renameat(AT_FDCWD, from, AT_FDCWD, path);
}

}  // namespace steptime::guard
