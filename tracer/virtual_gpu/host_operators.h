// Records what the host computes on its own large tensors, since the GPU may be waiting for it.
#pragma once

#include "tracer/virtual_gpu/call.h"

namespace steptime::vgpu {

enum class HostCall : std::uint8_t {
  none,       // it is small, a view, or concerns the GPU
  composite,  // its parts are to be recorded
  kernel,
};

[[nodiscard]] HostCall host_call_of(const Call& call);

void record_host_operator(const Call& call, std::span<const c10::IValue> results);

// A DataLoader's work on this thread is timed apart, and is not recorded.
void set_loading_data(bool loading);

}  // namespace steptime::vgpu
