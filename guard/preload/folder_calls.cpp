// The functions that list folders, and those that tell the script where it is.
#include <dirent.h>
#include <glob.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <mutex>

#include "guard/preload/interposing.h"

namespace steptime::guard {
namespace {

struct Listing {
  std::vector<dirent> entries;
  std::size_t next = 0;
};

// For the open folders whose entries are not the real ones. They are never destroyed, since exit handlers list too.
struct Listings {
  Listings();

  std::mutex mutex;
  std::map<DIR*, Listing> by_stream;
};

std::atomic<bool> has_listed = false;

Listings& listings() {
  static auto* const all = new Listings();
  return *all;
}

Listings::Listings() {
  const auto unlock = [] { listings().mutex.unlock(); };
  ::pthread_atfork([] { listings().mutex.lock(); }, unlock, unlock);
  has_listed = true;
}

DIR* listed_as_seen(DIR* stream) {
  if (stream == nullptr) return nullptr;
  either([] { return 0; },
         [&](const Guard& guard) {
           const std::string real = path_of(::dirfd(stream)), name = guard.view.name_of(real);
           if (!guard.view.alters(name)) return 0;
           std::map<std::string, Status> entries = guard.view.list({.name = name, .content = real});
           entries["."] = entries[".."] = status_of(real).value_or(Status());
           Listing listing;
           for (const auto& [part, status] : entries) {
             dirent& entry = listing.entries.emplace_back();
             entry.d_ino = status.st_ino;
             entry.d_reclen = sizeof(dirent);
             entry.d_type = IFTODT(status.st_mode);
             part.copy(entry.d_name, sizeof(entry.d_name) - 1);
           }
           const std::scoped_lock lock(listings().mutex);
           listings().by_stream[stream] = std::move(listing);
           return 0;
         });
  return stream;
}

// Into the caller's buffer, or a new one.
char* copied(const std::string& text, char* buffer, std::size_t size) {
  if (buffer == nullptr) return ::strdup(text.c_str());
  if (text.size() >= size) fail(ERANGE);
  return static_cast<char*>(std::memcpy(buffer, text.c_str(), text.size() + 1));
}

}  // namespace

INTERPOSE(DIR*, opendir, (const char* path)) {
  return listed_as_seen(look(AT_FDCWD, path, true, [](const char* folder) { return REAL(opendir)(folder); }));
}
INTERPOSE(DIR*, fdopendir, (int descriptor)) { return listed_as_seen(REAL(fdopendir)(descriptor)); }
INTERPOSE(void, rewinddir, (DIR * stream)) { REAL(rewinddir)(listed_as_seen(stream)); }

INTERPOSE(dirent*, readdir, (DIR * stream)) {
  if (has_listed) {
    const std::scoped_lock lock(listings().mutex);
    if (const auto found = listings().by_stream.find(stream); found != listings().by_stream.end()) {
      auto& [entries, next] = found->second;
      return next < entries.size() ? &entries[next++] : nullptr;
    }
  }
  return REAL(readdir)(stream);
}
INTERPOSE(int, readdir_r, (DIR * stream, dirent* buffer, dirent** result)) {
  const dirent* entry = guarded_readdir(stream);
  if (entry != nullptr) std::memcpy(buffer, entry, offsetof(dirent, d_name) + std::strlen(entry->d_name) + 1);
  *result = entry != nullptr ? buffer : nullptr;
  return 0;
}
ALSO_AS(readdir, readdir64);
ALSO_AS(readdir_r, readdir64_r);

INTERPOSE(int, closedir, (DIR * stream)) {
  if (has_listed) {
    const std::scoped_lock lock(listings().mutex);
    listings().by_stream.erase(stream);
  }
  return REAL(closedir)(stream);
}

INTERPOSE(int, glob, (const char* pattern, int flags, int (*on_error)(const char*, int), glob_t* found)) {
  if ((flags & GLOB_ALTDIRFUNC) == 0) {
    found->gl_opendir = [](const char* path) -> void* { return guarded_opendir(path); };
    found->gl_readdir = [](void* stream) { return guarded_readdir(static_cast<DIR*>(stream)); };
    found->gl_closedir = [](void* stream) { guarded_closedir(static_cast<DIR*>(stream)); };
    found->gl_stat = guarded_stat;
    found->gl_lstat = guarded_lstat;
  }
  return REAL(glob)(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
}
ALSO_AS(glob, glob64);

INTERPOSE(int, chdir, (const char* path)) {
  return look(AT_FDCWD, path, true, [](const char* folder) { return REAL(chdir)(folder); });
}

INTERPOSE(char*, getcwd, (char* buffer, size_t size)) {
  return either([&] { return REAL(getcwd)(buffer, size); },
                [&](const Guard& guard) { return copied(guard.view.name_of(path_of(AT_FDCWD)), buffer, size); });
}
INTERPOSE(char*, __getcwd_chk, (char* buffer, size_t size, size_t)) { return guarded_getcwd(buffer, size); }
INTERPOSE(char*, get_current_dir_name, ()) { return guarded_getcwd(nullptr, 0); }

INTERPOSE(char*, realpath, (const char* path, char* buffer)) {
  // dlsym() may find the oldest version of realpath(), which needs a buffer.
  const auto real = [&]() -> char* {
    std::array<char, PATH_MAX> own;
    char* const found = REAL(realpath)(path, buffer != nullptr ? buffer : own.data());
    return found != nullptr && buffer == nullptr ? ::strdup(found) : found;
  };
  if (!is_given(path)) return real();
  return either(real, [&](const Guard& guard) {
    const Place place = guard.view.find(AT_FDCWD, path, true);
    if (!place.exists()) fail(ENOENT);
    return copied(place.is_descriptor ? guard.view.name_of(target_of(place.content)) : place.name, buffer, PATH_MAX);
  });
}
INTERPOSE(char*, __realpath_chk, (const char* path, char* buffer, size_t)) { return guarded_realpath(path, buffer); }
INTERPOSE(char*, canonicalize_file_name, (const char* path)) { return guarded_realpath(path, nullptr); }

INTERPOSE(ssize_t, readlinkat, (int base, const char* path, char* text, size_t size)) {
  return look(base, path, false, [&](const char* link) { return REAL(readlinkat)(base, link, text, size); });
}
INTERPOSE(ssize_t, readlink, (const char* path, char* text, size_t size)) {
  return guarded_readlinkat(AT_FDCWD, path, text, size);
}
INTERPOSE(ssize_t, __readlink_chk, (const char* path, char* text, size_t size, size_t)) {
  return guarded_readlink(path, text, size);
}

}  // namespace steptime::guard
