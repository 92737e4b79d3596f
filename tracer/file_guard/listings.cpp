#include "tracer/file_guard/listings.h"

#include <pthread.h>

#include <mutex>

namespace steptime::file_guard {
namespace {

struct Listing {
  std::vector<dirent> entries;
  std::size_t next = 0;
};

std::mutex listings_mutex;
std::map<DIR*, Listing> listings;
std::atomic<bool> has_listed = false;

}  // namespace

void list_as_seen(const View& view, DIR* stream) {
  const std::string folder = path_of(::dirfd(stream));
  if (!view.alters(folder)) return;
  Listing listing;
  for (const auto& [name, content] : view.list(folder)) {
    const auto status = status_of(content);
    if (!status) continue;
    dirent& entry = listing.entries.emplace_back();
    entry.d_ino = status->st_ino;
    entry.d_reclen = sizeof(dirent);
    entry.d_type = IFTODT(status->st_mode);
    name.copy(entry.d_name, sizeof(entry.d_name) - 1);
  }
  if (!has_listed.exchange(true)) {
    const auto unlock = [] { listings_mutex.unlock(); };
    ::pthread_atfork([] { listings_mutex.lock(); }, unlock, unlock);
  }
  const std::scoped_lock lock(listings_mutex);
  listings[stream] = std::move(listing);
}

dirent* read_folder(DIR* stream) {
  if (has_listed) {
    const std::scoped_lock lock(listings_mutex);
    if (const auto found = listings.find(stream); found != listings.end()) {
      auto& [entries, next] = found->second;
      return next < entries.size() ? &entries[next++] : nullptr;
    }
  }
  return ::readdir(stream);
}

int close_folder(DIR* stream) {
  if (has_listed) {
    const std::scoped_lock lock(listings_mutex);
    listings.erase(stream);
  }
  return ::closedir(stream);
}

void forget_listings() {
  const std::scoped_lock lock(listings_mutex);
  listings.clear();
}

}  // namespace steptime::file_guard
