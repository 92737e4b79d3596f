// When a tensor on the host counts as large. Python reads these too, so the file is free of LibTorch.
#pragma once

#include <cstdint>

namespace steptime::vgpu {

// Arithmetic on this many is recorded, or skipped. A pass over fewer takes about as long as the call itself.
constexpr std::int64_t large_host_elements = 65'536;
// A weight of this size may be left unfilled.
constexpr std::uint64_t large_host_bytes = 1'048'576;

}  // namespace steptime::vgpu
