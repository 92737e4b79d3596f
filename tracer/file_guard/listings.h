// The C library's functions for reading folders, as the script sees those.
#pragma once

#include <dirent.h>

#include "tracer/file_guard/view.h"

namespace steptime::file_guard {

// From here on the stream gives the view's entries, if those are not the real ones.
void list_as_seen(const View& view, DIR* stream);
dirent* read_folder(DIR* stream);
int close_folder(DIR* stream);
void forget_listings();

}  // namespace steptime::file_guard
