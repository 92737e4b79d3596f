// Keeps a traced script from changing existing files or leaving made-up weights on disk, by answering its calls to
// the C library. No existing file is touched and then restored, and nothing stands in for a temporary file on the
// real disk, so a kill at any moment loses nothing and leaves no checkpoint.
#pragma once

#include <atomic>

#include "tracer/file_guard/changes.h"

namespace steptime::file_guard {

struct Guard {
  explicit Guard(const std::string& root) : records(root) { records.create(); }

  Records records;
  View view{records};
  Policy policy{records};
  Changes changes{records, view, policy};
};

// The one that is up. A guard is never deleted, as other threads may still be in a call.
inline std::atomic<Guard*> current_guard = nullptr;

inline thread_local Purpose thread_purpose = Purpose::unknown;
inline thread_local int thread_unguarded = 0;

// While one exists, this thread's calls reach the real disk.
struct Unguarded {
  Unguarded() { ++thread_unguarded; }
  Unguarded(const Unguarded&) = delete;
  Unguarded& operator=(const Unguarded&) = delete;
  ~Unguarded() { --thread_unguarded; }
};

// Sends the file calls of the libraries that are loaded now to the current guard. Call it again once more are.
void divert_file_calls();
void restore_file_calls();

}  // namespace steptime::file_guard
