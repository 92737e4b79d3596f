#pragma once

namespace steptime::guard {

// Set while an HTTP client of this thread makes a request that it has judged to be a read.
inline thread_local bool thread_only_reads = false;
// Set for a program that is known to only read, such as curl without a body.
inline bool program_only_reads = false;

}  // namespace steptime::guard
