#include "estimator/process/keeper.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <chrono>
#include <optional>
#include <set>

#include "estimator/process/scratch.h"
#include "guard/disk.h"
#include "guard/processes.h"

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
    ::execvpe(job.command[0], job.command, job.environment);
    std::ignore = ::write(report, &errno, sizeof(errno));
    ::_exit(1);
  }
  ::close(ends[1]);
  std::ignore = ::read(failure.get(), &error, sizeof(error));
  return child;
}

// Such as locks, and the ends of pipes, which must go when steptime or the child does.
void close_inherited(int except) {
  for (const std::string& number : guard::names_in("/proc/self/fd")) {
    if (const int descriptor = std::stoi(number); descriptor > STDERR_FILENO && descriptor != except)
      ::close(descriptor);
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

void adopt_orphans() { ::prctl(PR_SET_CHILD_SUBREAPER, 1); }

// Orphans become this process's children, whatever session they are in, so each generation is found in its turn.
void end_descendants() {
  constexpr int pause_us = 5000;
  const auto deadline = KeeperClock::now() + grace_for_leftovers;
  std::set<pid_t> asked;
  for (pid_t ended = 0; (ended = ::waitpid(-1, nullptr, WNOHANG)) >= 0;) {
    if (ended > 0) continue;
    if (KeeperClock::now() > deadline + (5 * grace_after_signal)) return;  // it is another user's, or stuck in a driver
    for (const guard::Process& process : guard::all_processes()) {
      if (process.parent != ::getpid()) continue;
      if (asked.insert(process.id).second) ::kill(process.id, SIGTERM);
      if (KeeperClock::now() > deadline) ::kill(process.id, SIGKILL);
    }
    ::usleep(pause_us);
  }
}

void keep(const KeptJob& job) noexcept {
  std::ignore = std::signal(SIGCHLD, SIG_DFL);
  adopt_orphans();
  ::prctl(PR_SET_NAME, guard::keeper_name);  // beyond the reach of `killall steptime`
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
