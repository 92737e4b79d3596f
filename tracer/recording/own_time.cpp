#include "tracer/recording/own_time.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <fstream>

namespace steptime {
namespace {

std::atomic<pid_t> backward_thread = 0;

// 0 where the kernel keeps no such figures.
double seconds_waited_by(pid_t thread) {
  double running_ns = 0;
  double waiting_ns = 0;
  std::ifstream("/proc/self/task/" + std::to_string(thread) + "/schedstat") >> running_ns >> waiting_ns;
  return waiting_ns / 1e9;
}

}  // namespace

double own_seconds() {
  const double waited = seconds_waited_by(::getpid()) + (backward_thread != 0 ? seconds_waited_by(backward_thread) : 0);
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count() - waited;
}

void count_this_threads_waits() {
  thread_local const auto thread = static_cast<pid_t>(::syscall(SYS_gettid));
  if (backward_thread == 0 && thread != ::getpid()) backward_thread = thread;
}

}  // namespace steptime
