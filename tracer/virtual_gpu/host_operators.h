// Records what the host computes on its own large tensors, since the GPU may be waiting for it.
#pragma once

#include "tracer/virtual_gpu/call.h"

namespace steptime::vgpu {

enum class HostCall : std::uint8_t {
  none,       // it is small, a view, or concerns the GPU
  composite,  // its parts are to be recorded
  subclass,   // its class makes the real calls, as for FSDP's offloaded shards
  kernel,
};

[[nodiscard]] HostCall host_call_of(const Call& call);

void record_host_operator(const Call& call, std::span<const c10::IValue> results);

// torch hides a subclass's own calls from the interceptor. Python brings them back between a call of this with true and
// one with false.
using SubclassWatcher = void (*)(bool watching);
inline SubclassWatcher host_subclass_watcher = [](bool) {};

// A DataLoader's work on this thread is timed apart, and is not recorded.
void set_loading_data(bool loading);

}  // namespace steptime::vgpu
