// Finished downloads last. They are made in the overlay like any file, set aside when the downloader returns, and put
// on the real disk once the run is over, by a process outside the guard.
#pragma once

#include "guard/view.h"

namespace steptime::guard {

// Sets aside the file or link of this name, or all those in the folder of this name.
void set_download_aside(const Store& store, const View& view, const Place& download);

// A folder that holds no store is left alone. Nothing real is replaced, and a download that the script went on to
// change is dropped.
void keep_downloads(const std::string& store_root);

}  // namespace steptime::guard
