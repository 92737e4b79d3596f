#pragma once

namespace steptime {

// A clock that stands still while the process waits for a core, so that a busy machine watches as many steps.
[[nodiscard]] double own_seconds();

}  // namespace steptime
