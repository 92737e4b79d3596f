// The thin layer in which a CPU and a GPU differ.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <memory>

#include "estimator/measure/sampling.h"
#include "steptime/gpu_identity.h"

namespace steptime::real {

// Queues a kernel that spins for so many of the GPU's clock cycles.
using Spin = void (*)(std::int64_t cycles);

// Both overwrite a buffer the size of the device's last cache for a cold sample.
[[nodiscard]] std::unique_ptr<Timer> wall_clock_timer(const GpuIdentity& cpu);
[[nodiscard]] std::unique_ptr<Timer> event_timer(const GpuIdentity& gpu, Spin spin);

// Waits for the device. Throws where an earlier kernel has ruined its context.
void synchronize(c10::Device device);

}  // namespace steptime::real
