// Lets a script build a model larger than the host. Untouched pages cost no memory, so once a session has
// filled 256 MiB of host tensors, the initialisation of further large ones is skipped and they read as zeros.
#pragma once

#include "tracer/virtual_gpu/call.h"

namespace steptime::vgpu {

void reset_host_weights();

// Whether the call is one that this concerns at all: a quick test for every call.
[[nodiscard]] bool touches_large_host_tensor(const Call& call);

// The results where the call's work can be left undone; else nothing.
[[nodiscard]] std::optional<Values> skip_host_initialisation(const Call& call);

// Likewise for an update from gradients that came from the virtual GPU. It leaves its tensors as they are, so that an
// offloaded optimizer takes neither this machine's time nor its memory.
[[nodiscard]] std::optional<Values> skip_made_up_arithmetic(const Call& call);

// For a host tensor whose values are made up: it reads as zeros, and its copies are left unfilled too.
void leave_unfilled(const at::Tensor& host);

// Zeroes a host tensor, giving whole pages back to the system where it can.
void zero_without_touching(const at::Tensor& host);

}  // namespace steptime::vgpu
