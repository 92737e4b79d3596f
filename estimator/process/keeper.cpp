#include "estimator/process/keeper.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <chrono>
#include <fstream>
#include <optional>
#include <set>
#include <sstream>

#include "estimator/process/scratch.h"
#include "tracer/file_guard/guard.h"

namespace steptime {
namespace {

using KeeperClock = std::chrono::steady_clock;

constexpr std::chrono::seconds grace_after_signal{2};
constexpr std::chrono::milliseconds grace_for_leftovers{300};

// The child stays in steptime's process group, where the terminal reaches it.
pid_t start_kept(const KeptJob& job, int& error) {
  std::array<int, 2> ends{-1, -1};
  const pid_t child = ::pipe2(ends.data(), O_CLOEXEC) == 0 ? ::fork() : -1;
  if (child < 0) error = errno;
  const Descriptor failure(ends[0]);
  if (child == 0) {
    const int report = ::fcntl(ends[1], F_DUPFD_CLOEXEC, given_descriptor + 1);
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::dup2(STDERR_FILENO, STDOUT_FILENO);
    if (job.given >= 0) ::fcntl(::dup2(job.given, given_descriptor), F_SETFD, 0);
    ::sigprocmask(SIG_SETMASK, &job.signal_mask, nullptr);
    ::execvp(job.command[0], job.command);
    std::ignore = ::write(report, &errno, sizeof(errno));
    ::_exit(1);
  }
  ::close(ends[1]);
  std::ignore = ::read(failure.get(), &error, sizeof(error));
  return child;
}

// Such as locks, and the ends of pipes, which must go when steptime or the child does.
void close_inherited(int except) {
  for (const std::string& number : file_guard::names_in("/proc/self/fd")) {
    if (const int descriptor = std::stoi(number); descriptor > STDERR_FILENO && descriptor != except)
      ::close(descriptor);
  }
}

std::vector<pid_t> own_children() {
  std::vector<pid_t> children;
  for (const std::string& process : file_guard::names_in("/proc")) {
    if (process[0] > '9') continue;
    std::string text;
    std::getline(std::ifstream("/proc/" + process + "/stat"), text, '\0');
    char state = 0;
    pid_t parent = 0;
    std::istringstream(text.substr(text.rfind(')') + 1)) >> state >> parent;
    if (parent == ::getpid()) children.push_back(std::stoi(process));
  }
  return children;
}

// Orphans become this process's children, whatever session they are in, so each generation is found in its turn.
void end_descendants() {
  constexpr int pause_us = 5000;
  const auto deadline = KeeperClock::now() + grace_for_leftovers;
  std::set<pid_t> asked;
  for (pid_t ended = 0; (ended = ::waitpid(-1, nullptr, WNOHANG)) >= 0;) {
    if (ended > 0) continue;
    if (KeeperClock::now() > deadline + (5 * grace_after_signal)) return;  // it is another user's, or stuck in a driver
    for (const pid_t child : own_children()) {
      if (asked.insert(child).second) ::kill(child, SIGTERM);
      if (KeeperClock::now() > deadline) ::kill(child, SIGKILL);
    }
    ::usleep(pause_us);
  }
}

int wait_relaying(pid_t child, int line) {
  sigset_t endings;
  sigemptyset(&endings);
  sigaddset(&endings, SIGCHLD);
  std::array<pollfd, 2> sources{{{.fd = ::signalfd(-1, &endings, SFD_NONBLOCK), .events = POLLIN, .revents = 0},
                                 {.fd = line, .events = POLLIN, .revents = 0}}};
  constexpr int tick_ms = 50;
  std::optional<KeeperClock::time_point> deadline;
  while (true) {
    int status = 0;
    for (pid_t ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended == child) return status;
    }
    if (deadline && KeeperClock::now() > *deadline) ::kill(child, SIGKILL);
    ::poll(sources.data(), sources.size(), deadline ? tick_ms : -1);
    signalfd_siginfo ending{};
    std::ignore = ::read(sources[0].fd, &ending, sizeof(ending));
    if (sources[1].revents == 0) continue;
    unsigned char signal = SIGTERM;
    if (::read(line, &signal, 1) != 1) sources[1].fd = -1;  // steptime has gone
    ::kill(child, signal);
    deadline = deadline.value_or(KeeperClock::now() + grace_after_signal);
  }
}

}  // namespace

void keep(const KeptJob& job) noexcept {
  const file_guard::Unguarded own_calls;
  std::ignore = std::signal(SIGCHLD, SIG_DFL);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  ::prctl(PR_SET_NAME, "child-keeper");  // beyond the reach of `killall steptime`
  KeeperReport report;
  const pid_t child = start_kept(job, report.start_error);
  ::setsid();  // and of a signal to the process group
  close_inherited(job.line);
  if (child > 0) report.wait_status = wait_relaying(child, job.line);
  end_descendants();
  if (::send(job.line, &report, sizeof(report), MSG_NOSIGNAL) < 0) remove_abandoned_scratch();
  ::_exit(0);
}

}  // namespace steptime
