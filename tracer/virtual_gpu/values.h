// Real values for small tensors, so that control flow on masks, indices and constants is exact, and plausible
// values where the real ones depend on weights or data.
#pragma once

#include "tracer/virtual_gpu/allocator.h"
#include "tracer/virtual_gpu/call.h"

namespace steptime::vgpu {

// How far some tensors' values can be trusted.
struct Knowledge {
  bool available = true;
  const char* guess = nullptr;  // null where they are exact

  void include(const at::Tensor& tensor);
};

[[nodiscard]] bool has_exact_values(const at::Tensor& tensor);

// How far the values that the call reads can be trusted.
[[nodiscard]] Knowledge knowledge_of_inputs(const Call& call);

// The tensor's values on the host, sharing their memory. Its knowledge must be available.
[[nodiscard]] at::Tensor host_view(const at::Tensor& tensor);

// Sets the contents of all that the call wrote: computed where it is small and its inputs are at hand.
void update_values(const Call& call, const Values& results);

// Gives a GPU tensor the values of a host tensor, if it is small enough to keep them.
void store_values(const at::Tensor& tensor, const at::Tensor& host, const char* guess);

void forget_values(const at::Tensor& tensor);

// Copies a GPU tensor to the host, recording any assumption that this takes.
void read_values(const at::Tensor& tensor, const at::Tensor& host);

}  // namespace steptime::vgpu
