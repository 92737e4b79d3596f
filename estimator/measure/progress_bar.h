#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

namespace steptime {

// On standard error: redrawn in place on a terminal, and a line now and then in a log.
class ProgressBar {
 public:
  ProgressBar(std::string_view doing, std::size_t total);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // The first call starts the clock.
  void show(std::size_t done);

 private:
  using Clock = std::chrono::steady_clock;

  std::string doing_;
  std::size_t total_;
  bool on_terminal_;
  std::optional<Clock::time_point> began_;
  Clock::time_point shown_;
};

}  // namespace steptime
