#pragma once

namespace steptime {

// A clock that stands still while the step waits for a core, so that a busy machine watches as many steps.
[[nodiscard]] double own_seconds();

// For the thread that runs backward passes while the main one waits.
void count_this_threads_waits();

}  // namespace steptime
