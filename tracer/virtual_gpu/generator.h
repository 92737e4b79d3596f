// The virtual GPU's random number generators. Their state is CUDA's: a Philox seed and an offset.
#pragma once

#include <ATen/core/Generator.h>

#include "tracer/virtual_gpu/call.h"

namespace steptime::vgpu {

[[nodiscard]] at::Generator new_gpu_generator();

// Python replaces it with one that it has an object for.
[[nodiscard]] at::Generator& default_gpu_generator();

// Draws the values of small random tensors, for a GPU generator or the default one. Equal states give equal values,
// though not those of a real GPU.
[[nodiscard]] at::Generator host_generator_for(const std::optional<at::Generator>& generator);

// Moves the offset on, if the call drew random numbers.
void advance_generator(const Call& call, const Values& results);

}  // namespace steptime::vgpu
