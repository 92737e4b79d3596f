// Sees each call that the user's code makes, on any device, before autocast and autograd do.
#pragma once

namespace steptime::vgpu {

void install_interceptor();

// Lets calls pass unseen, as the compiler's must. Excluding the key would do that too, but Dynamo's guards record it.
void pause_interceptor(bool paused);

}  // namespace steptime::vgpu
