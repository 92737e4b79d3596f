// Points the functions that loaded libraries import at guarded ones, as LD_PRELOAD would, but in a running process.
#pragma once

namespace steptime::guard {

// For the libraries that are loaded now. Call it again once more are.
void divert_imports();
void restore_imports();

}  // namespace steptime::guard
