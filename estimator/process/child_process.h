// Runs a module of the Python package in a process of its own, so that nothing there can take the report down.
#pragma once

#include <csignal>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "estimator/process/scratch.h"
#include "guard/store.h"

namespace steptime {

class Interrupted : public std::runtime_error {
 public:
  explicit Interrupted(int signal) : std::runtime_error("interrupted"), signal_(signal) {}
  [[nodiscard]] int signal() const { return signal_; }

 private:
  int signal_;
};

// While one exists, a signal that asks this process to end goes to its child instead, and is remembered.
class SignalRelay {
 public:
  SignalRelay();
  SignalRelay(const SignalRelay&) = delete;
  SignalRelay& operator=(const SignalRelay&) = delete;
  ~SignalRelay();

  static void throw_if_interrupted();

 private:
  std::map<int, struct sigaction> handlers_before_;
};

// $STEPTIME_PYTHON, which the package's own entry point sets; else python3.
[[nodiscard]] std::string default_python();

struct ChildJob {
  std::string python = default_python();
  std::string module;  // of the package; its main() is called
  std::vector<std::string> arguments;
  const guard::Store* guard = nullptr;  // which the child and all its descendants join
  // If set, it is given each line that the child writes to descriptor 3.
  std::function<void(const std::string&)> on_line;
  double most_silence_seconds = 0;  // between two such lines; 0 for no limit
};

struct ChildEnd {
  int status = 0;
  int signal = 0;
  bool timed_out = false;
  bool out_of_memory = false;  // the kernel killed it for that

  [[nodiscard]] std::string text() const;  // "was ended by signal 6 (Aborted)"
};

// How many processes the kernel has killed for want of memory.
[[nodiscard]] long memory_kills();
[[nodiscard]] ChildEnd child_end(int wait_status, long memory_kills_before);

// A running job. It and all that it starts end with this object, or with this process, after a short grace.
class Child {
 public:
  // The child finds `given`, if there is one, as its descriptor 3.
  Child(const ChildJob& job, const Descriptor& given);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  void kill() const;
  // Call it once.
  ChildEnd wait();

 private:
  std::string program_;
  long memory_kills_ = memory_kills();
  int line_ = -1;  // to its keeper
  int outer_line_ = -1;
  pid_t keeper_ = 0;
};

// The child's standard output goes to standard error. An interrupt is passed on, and throws Interrupted once the
// child has gone.
ChildEnd run_child(const ChildJob& job);

}  // namespace steptime
