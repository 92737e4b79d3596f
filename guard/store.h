// What the processes under one guard share. It is all in one scratch folder, so that any descendant can join:
//
//   settings           Settings
//   overlay/shared     Shared
//   overlay/tree       the script's entries, each under the path by which the script knows it
//   overlay/inodes     copies of the real files that it wrote to, and its modes and times for other real entries
//   overlay/drafts     entries that are not whole yet
//   overlay/segments   a link to each segment of shared memory that the tree has made
//   overlay/*          journals: of folders that moved, of finished downloads, and of what was held back
//   run                steptime's own files about the run, which the guard lets through
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>

#include "guard/disk.h"

namespace steptime::guard {

// The environment variable that names the scratch folder to each descendant.
constexpr const char* store_variable = "STEPTIME_GUARD";

constexpr const char* segments_folder = "/dev/shm";

struct Settings {
  std::string library;            // what each program preloads
  std::string python_start;       // the folder of the sitecustomize.py that each Python runs
  std::string cache;              // the part of steptime's cache that is written during a run
  std::vector<std::string> kept;  // the user's folders in which changes last
  bool allows_network = false;
  bool has_real_ranks = false;  // under torchrun: they reach each other over the network and shared memory
};

// A set of hashes that may claim to hold what it does not, but never the reverse.
class Filter {
 public:
  void add(std::size_t hash) { marks_[hash % marks_.size()] = true; }
  [[nodiscard]] bool may_hold(std::size_t hash) const { return marks_[hash % marks_.size()]; }

 private:
  std::array<std::atomic<bool>, 1U << 16U> marks_;  // as many as there are ports, so that those are exact
};

// In memory that all the processes map. With these, most look-ups never touch the overlay.
struct Shared {
  pthread_mutex_t changing;
  std::atomic<std::uint64_t> drafts;
  std::atomic<bool> has_moved_folders;
  std::atomic<bool> has_copied_hard_link;  // whose other names are unknown
  std::atomic<bool> is_full;
  Filter names;   // the last part of each path that was made, removed or changed
  Filter inodes;  // of overlay/inodes
  Filter ports;   // on which the tree has listened for TCP
  Filter datagram_ports;
  Filter abstract_sockets;
};

enum class HeldBack : char {
  file = 'f',
  request = 's',     // the script was told that it had been sent
  connection = 'c',  // refused
  program = 'p',     // beyond the overlay's reach, so it could only read
};

class Store {
 public:
  // Joins the store in a folder. With settings, it makes one there first.
  explicit Store(std::string root, const Settings* settings = nullptr);

  [[nodiscard]] const std::string& root() const { return root_; }
  [[nodiscard]] const std::string& tree() const { return tree_; }
  [[nodiscard]] std::string in_overlay(const std::string& name) const { return root_ + "/overlay/" + name; }
  [[nodiscard]] std::string run_folder() const { return root_ + "/run"; }
  [[nodiscard]] std::string mark_of_segment(const std::string& name) const { return in_overlay("segments/" + name); }
  [[nodiscard]] std::string new_draft() const;
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] Shared& shared() const { return *shared_; }

  // Whether a real path is the guard's own, or one that the script may really change.
  [[nodiscard]] bool holds(const std::string& path) const { return is_within(path, root_); }
  [[nodiscard]] bool lets_through(const std::string& path) const;

  void note(HeldBack kind, const std::string& what) const;
  // Once each, in order.
  [[nodiscard]] std::vector<std::string> noted(HeldBack kind) const;

  // Forgets all changes, for the next run. No process may be using the store.
  void clear() const;

 private:
  std::string root_;
  std::string tree_;
  Settings settings_;
  Shared* shared_;  // never unmapped, as other threads may still be in a call when the guard ends
};

// Removes the shared memory that a store's processes have left. A folder that holds no store is left alone.
void remove_segments(const std::string& store_root);

// One change at a time, in all the processes. Reading takes no lock: each change keeps the view whole at every step.
class ChangeLock {
 public:
  explicit ChangeLock(const Store& store);
  ChangeLock(const ChangeLock&) = delete;
  ChangeLock& operator=(const ChangeLock&) = delete;
  ~ChangeLock() { ::pthread_mutex_unlock(mutex_); }

 private:
  pthread_mutex_t* mutex_;
};

}  // namespace steptime::guard
