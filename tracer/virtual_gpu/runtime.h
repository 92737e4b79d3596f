// Stands in for the CUDA runtime inside LibTorch: the device guard, streams, events and hooks.
#pragma once

namespace steptime::vgpu {

// Lasts for the life of the process: with CUDA's own guard back, a surviving tensor would abort it.
// Throws InputError where real CUDA is already in use.
void install_runtime();

}  // namespace steptime::vgpu
