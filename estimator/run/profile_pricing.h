// A profiler file made ready to price, for its own GPU or for another.
#pragma once

#include <filesystem>
#include <optional>

#include "steptime/device.h"
#include "tracer/profile/profile.h"

namespace steptime {

struct LoadedProfile {
  // Every launch of its trace can be priced. An unpriced operator has become a stand-in that takes its measured time
  // on the profiled GPU and scales with memory bandwidth: reports list it as unmodelled, and comparing it with its
  // measurement says nothing.
  Profile profile;
  std::optional<Device> device;  // the profiled GPU, where the table has it
};

// Throws InputError. A file without shapes loads, with a warning among its assumptions and no step in its trace.
[[nodiscard]] LoadedProfile load_profile(const std::filesystem::path& path);

}  // namespace steptime
