#include "estimator/process/child_process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <fstream>
#include <mutex>

#include "estimator/process/keeper.h"
#include "guard/environment.h"
#include "steptime/error.h"

namespace steptime {
namespace {

std::atomic<int> latest_line = -1;
std::atomic<int> stop_signal = 0;
int relays = 0;

void send_signal(int line, int signal) {
  const auto number = static_cast<unsigned char>(signal);
  ::send(line, &number, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

void pass_on(int signal) {
  const int code = errno;
  stop_signal = signal;
  send_signal(latest_line, signal);
  errno = code;
}

std::vector<std::string> command_of(const ChildJob& job) {
  // The working folder is taken off the module path, as it is for a script that Python runs itself.
  std::vector<std::string> command{
      job.python, "-c",
      fmt::format("import sys; sys.path[:] = filter(None, sys.path); from steptime.{} import main; main()",
                  job.module)};
  command.insert(command.end(), job.arguments.begin(), job.arguments.end());
  return command;
}

// False where the child fell silent for too long. The wait for its first line, which may include a build, has no
// limit.
bool relay_lines(const Descriptor& lines, const ChildJob& job) {
  const double limit_ms = std::min(job.most_silence_seconds * 1000, 2e9);
  int patience = -1;
  std::string pending;
  std::array<char, 4096> chunk{};
  while (true) {
    pollfd request{.fd = lines.get(), .events = POLLIN, .revents = 0};
    const int ready = ::poll(&request, 1, patience);
    if (ready == 0) return false;
    const ssize_t count = ready < 0 ? -1 : ::read(lines.get(), chunk.data(), chunk.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return true;
    if (limit_ms > 0) patience = static_cast<int>(limit_ms);
    pending.append(chunk.data(), count);
    for (auto end = pending.find('\n'); end != std::string::npos; end = pending.find('\n')) {
      job.on_line(pending.substr(0, end));
      pending.erase(0, end + 1);
    }
  }
}

}  // namespace

SignalRelay::SignalRelay() {
  if (relays++ == 0) stop_signal = 0;
  struct sigaction relay{};
  relay.sa_handler = pass_on;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
    struct sigaction& before = handlers_before_[signal];
    ::sigaction(signal, nullptr, &before);
    if (signal != SIGHUP || before.sa_handler != SIG_IGN) ::sigaction(signal, &relay, nullptr);  // as under nohup
  }
}

SignalRelay::~SignalRelay() {
  --relays;
  for (const auto& [signal, before] : handlers_before_) ::sigaction(signal, &before, nullptr);
}

void SignalRelay::throw_if_interrupted() {
  if (stop_signal != 0) throw Interrupted(stop_signal);
}

std::string default_python() {
  const char* python = std::getenv("STEPTIME_PYTHON");
  return python != nullptr ? python : "python3";
}

std::string ChildEnd::text() const {
  if (timed_out) return "ran past the time limit";
  if (out_of_memory) return "was killed because this machine ran out of memory";
  if (signal == 0) return fmt::format("exited with status {}", status);
  return fmt::format("was ended by signal {} ({}){}", signal, strsignal(signal),
                     signal == SIGKILL ? "; the host may have run out of memory" : "");
}

long memory_kills() {
  std::ifstream counters("/proc/vmstat");
  long count = 0;
  for (std::string name; counters >> name >> count;) {
    if (name == "oom_kill") return count;
  }
  return 0;
}

ChildEnd child_end(int wait_status, long memory_kills_before) {
  const int signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0;
  return {.status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0,
          .signal = signal,
          .out_of_memory = signal == SIGKILL && memory_kills() > memory_kills_before};
}

Child::Child(const ChildJob& job, const Descriptor& given) : program_(job.python) {
  const guard::Words command = command_of(job);
  guard::Words environment = guard::words_of(environ);
  if (job.guard != nullptr) environment = guarded_environment(*job.guard, environment);
  const std::vector<char*> words = guard::array_of(command), variables = guard::array_of(environment);
  std::array<int, 2> ends{-1, -1};
  const bool is_connected = ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0;
  const Descriptor keepers_end(ends[1]);
  KeptJob kept{.command = words.data(), .environment = variables.data(), .given = given.get(), .line = ends[1]};
  sigset_t all;
  sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &kept.signal_mask);
  keeper_ = is_connected ? ::fork() : -1;
  if (keeper_ == 0) keep(kept);
  const int error = errno;
  ::pthread_sigmask(SIG_SETMASK, &kept.signal_mask, nullptr);
  if (keeper_ < 0) {
    ::close(ends[0]);
    throw InputError(fmt::format("cannot start {}: {}", program_, std::strerror(error)));
  }
  outer_line_ = latest_line.exchange(line_ = ends[0]);
  if (stop_signal != 0) send_signal(line_, stop_signal);
}

Child::~Child() {
  latest_line = outer_line_;
  kill();
  while (::waitpid(keeper_, nullptr, 0) < 0 && errno == EINTR) {
  }
  ::close(line_);
}

void Child::kill() const { send_signal(line_, SIGKILL); }

ChildEnd Child::wait() {
  KeeperReport report;
  while (::recv(line_, &report, sizeof(report), MSG_WAITALL) < 0 && errno == EINTR) {
  }
  if (report.start_error != 0)
    throw InputError(fmt::format("cannot start {}: {}", program_, std::strerror(report.start_error)));
  return child_end(report.wait_status, memory_kills_);
}

ChildEnd run_child(const ChildJob& job) {
  static std::mutex one_at_a_time;  // the signal handlers belong to the whole process
  const std::scoped_lock lock(one_at_a_time);
  std::array<int, 2> ends{-1, -1};
  if (job.on_line && ::pipe2(ends.data(), O_CLOEXEC) != 0)
    throw InputError(fmt::format("cannot create a pipe: {}", std::strerror(errno)));
  const Descriptor lines(ends[0]);
  const SignalRelay relay;
  Child child(job, Descriptor(ends[1]));
  const bool timed_out = lines && !relay_lines(lines, job);
  if (timed_out) child.kill();
  ChildEnd end = child.wait();
  SignalRelay::throw_if_interrupted();
  end.timed_out = timed_out;
  return end;
}

}  // namespace steptime
