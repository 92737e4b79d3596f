// HTTPS hides what a program does from the C library, so curl, wget and git are judged by their arguments.
#pragma once

#include "guard/environment.h"

namespace steptime::guard {

enum class Intent : std::uint8_t { unknown, reads, sends };

[[nodiscard]] Intent intent_of(const Words& command);

}  // namespace steptime::guard
