#include "guard/store.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "tracer/format/descriptor.h"

namespace steptime::guard {
namespace {

void write_settings(const std::string& file, const Settings& settings) {
  append_records(file, {settings.library, settings.python_start, settings.cache, settings.allows_network ? "1" : "",
                        settings.has_real_ranks ? "1" : ""});
  append_records(file, settings.kept);
}

Settings read_settings(const std::string& file) {
  constexpr std::size_t fixed = 5;
  const std::vector<std::string> records = records_in(file);
  if (records.size() < fixed) fail(ENOENT);
  return {.library = records[0],
          .python_start = records[1],
          .cache = records[2],
          .kept = {records.begin() + fixed, records.end()},
          .allows_network = !records[3].empty(),
          .has_real_ranks = !records[4].empty()};
}

Shared* map_shared(const std::string& file, bool is_new) {
  if (is_new) checked(::mkdir(folder_of(file).c_str(), S_IRWXU));
  const Descriptor memory(checked(::open(file.c_str(), O_RDWR | O_CLOEXEC | (is_new ? O_CREAT : 0), 0600)));
  // Its blocks are taken now, so that a full disk can still be noted in it.
  if (const int error = is_new ? ::posix_fallocate(memory.get(), 0, sizeof(Shared)) : 0) fail(error);
  void* const shared = ::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (shared == MAP_FAILED) fail(errno);
  return static_cast<Shared*>(shared);
}

}  // namespace

Store::Store(std::string root, const Settings* settings)
    : root_(std::move(root)),
      tree_(in_overlay("tree")),
      settings_(settings != nullptr ? *settings : read_settings(root_ + "/settings")),
      shared_(map_shared(in_overlay("shared"), settings != nullptr)) {
  if (settings == nullptr) return;
  checked(::mkdir(run_folder().c_str(), S_IRWXU));
  clear();
  write_settings(root_ + "/settings", settings_);
}

void Store::clear() const {
  remove_segments(root_);
  // The two folders themselves stay, since Landlock knows them by their inodes.
  for (const std::string& folder : {in_overlay(""), run_folder()}) {
    for (const std::string& name : names_in(folder)) {
      if (name != "shared") remove_tree(joined(folder, name));
    }
  }
  for (const char* folder : {"inodes", "drafts", "segments"}) checked(::mkdir(in_overlay(folder).c_str(), S_IRWXU));
  std::memset(static_cast<void*>(shared_), 0, sizeof(Shared));
  pthread_mutexattr_t attributes;
  ::pthread_mutexattr_init(&attributes);
  ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  ::pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_RECURSIVE);
  ::pthread_mutex_init(&shared_->changing, &attributes);
}

std::string Store::new_draft() const { return in_overlay("drafts/" + std::to_string(shared_->drafts++)); }

bool Store::lets_through(const std::string& path) const {
  const auto is_below = [&](const std::string& folder) { return path != folder && is_within(path, folder); };
  if (holds(path)) return !is_within(path, tree_);
  const bool is_about_a_process = path.starts_with("/proc/") && std::isdigit(static_cast<unsigned char>(path[6])) != 0;
  // NCCL has the driver pin these files' pages, which it can do only in a file system in memory.
  const bool is_nccls = settings_.has_real_ranks && path.starts_with("/dev/shm/nccl-");
  return is_about_a_process || is_nccls || is_below(settings_.cache) || std::ranges::any_of(settings_.kept, is_below);
}

void Store::note(HeldBack kind, const std::string& what) const {
  append_records(in_overlay("held-back"), {static_cast<char>(kind) + what});
}

std::vector<std::string> Store::noted(HeldBack kind) const {
  std::vector<std::string> found;
  std::set<std::string> seen;
  for (const std::string& record : records_in(in_overlay("held-back"))) {
    if (record.starts_with(static_cast<char>(kind)) && seen.insert(record).second) found.push_back(record.substr(1));
  }
  return found;
}

void remove_segments(const std::string& store_root) {
  const std::string marks = store_root + "/overlay/segments";
  if (!status_of(marks)) return;
  for (const std::string& name : names_in(marks)) ::unlink(joined(segments_folder, name).c_str());
}

ChangeLock::ChangeLock(const Store& store) : mutex_(&store.shared().changing) {
  if (::pthread_mutex_lock(mutex_) == EOWNERDEAD) ::pthread_mutex_consistent(mutex_);
}

}  // namespace steptime::guard
