// What Python asks of the guard's library, in the form of seam.h. An int is 0, or -1 with errno set. With no guard up,
// these do nothing.
#pragma once

#pragma GCC visibility push(default)
namespace steptime::guard_api {

extern "C" {
// Each is null where no guard is up.
const char* steptime_guard_root() noexcept;
const char* steptime_guard_cache() noexcept;

// For a process that did not preload the library.
int steptime_guard_join(const char* root) noexcept;
int steptime_guard_new_libraries() noexcept;
void steptime_guard_leave() noexcept;

bool steptime_guard_holds_back_requests() noexcept;
bool steptime_guard_is_own_port(int port) noexcept;
// Returns what held for this thread until now.
bool steptime_guard_set_only_reads(bool only_reads) noexcept;
int steptime_guard_note_request(const char* what) noexcept;

// Returns what to end it with, since one download may make others.
void* steptime_guard_begin_download() noexcept;
// What this thread has written in the folder since it began will last. A download that failed has no folder.
int steptime_guard_end_download(void* outer, const char* folder) noexcept;
}

}  // namespace steptime::guard_api
#pragma GCC visibility pop
