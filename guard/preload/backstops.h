// What the kernel enforces, for the system calls that do not pass through the C library. Neither needs any privilege,
// and neither can be undone, by this process or by what it starts.
#pragma once

#include "guard/store.h"

namespace steptime::guard {

// With Landlock: any write outside the overlay and the kept folders fails. It does nothing where the kernel lacks that.
void confine_writes(const Store& store);

// With seccomp, for a program that the overlay cannot reach: it can change no file and open no socket. False, with
// errno set, where the kernel lacks that; the program must then not start.
[[nodiscard]] bool allow_only_reading(bool allows_network);

}  // namespace steptime::guard
