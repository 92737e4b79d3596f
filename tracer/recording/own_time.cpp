#include "tracer/recording/own_time.h"

#include <chrono>
#include <fstream>

namespace steptime {

double own_seconds() {
  double running_ns = 0;
  double waiting_ns = 0;  // stays 0 where the kernel keeps no such figures
  std::ifstream("/proc/self/schedstat") >> running_ns >> waiting_ns;
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count() -
         (waiting_ns / 1e9);
}

}  // namespace steptime
