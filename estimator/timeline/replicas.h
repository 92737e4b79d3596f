#pragma once

#include "steptime/trace.h"

namespace steptime {

// How many groups of the GPUs work on different samples.
[[nodiscard]] int replicas_in(const Trace& trace);

}  // namespace steptime
