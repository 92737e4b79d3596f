// While a library works on made-up weights on the host, as an offloaded optimizer or an adapter's initialisation does,
// none of its arithmetic on large floating-point tensors need be done.
#pragma once

#include "tracer/virtual_gpu/call.h"

namespace steptime::vgpu {

// Returns the setting that held until now.
bool set_skipping_host_arithmetic(bool skipping);
[[nodiscard]] bool is_skipping_host_arithmetic();

// The results of a kernel on host tensors, if it is skipped: large ones read as zeros, and small real ones as ones.
[[nodiscard]] std::optional<Values> skip_host_arithmetic(const Call& call);

}  // namespace steptime::vgpu
