#include "estimator/run/trace_server.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <iostream>

#include "steptime/error.h"
#include "steptime/report.h"

namespace steptime {

std::shared_ptr<const Sandbox> TraceServer::fresh_sandbox() {
  if (sandbox_) {
    sandbox_->clear();
  } else {
    sandbox_ = std::make_shared<Sandbox>(permissions_);
  }
  return sandbox_;
}

ChildEnd TraceServer::run(const Script& script, const GpuIdentity& gpu) {
  SignalRelay::throw_if_interrupted();
  const std::string words = fmt::format("{} {} for {}", script.path, fmt::join(script.arguments, " "), gpu.id);
  std::cerr << fmt::format("steptime: {} tracing {}\n", progress_, printable(words));
  if (!server_) {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      throw InputError(fmt::format("cannot connect to Python: {}", std::strerror(errno)));
    }
    socket_ = std::make_unique<Descriptor>(ends[0]);
    const ChildJob job{
        .module = "_run.trace_server", .arguments = {path_, sandbox_->run_folder()}, .guard = &sandbox_->store()};
    server_ = std::make_unique<Child>(job, Descriptor(ends[1]));
  }
  const long kills = memory_kills();
  ::send(socket_->get(), "r", 1, MSG_NOSIGNAL);
  int wait_status = 0;
  ssize_t received = 0;
  while ((received = ::recv(socket_->get(), &wait_status, sizeof(wait_status), MSG_WAITALL)) < 0 && errno == EINTR) {
  }
  const bool has_answered = received == sizeof(wait_status);
  const ChildEnd end = has_answered ? child_end(wait_status, kills) : server_->wait();
  if (!has_answered) server_.reset();
  SignalRelay::throw_if_interrupted();
  return end;
}

}  // namespace steptime
