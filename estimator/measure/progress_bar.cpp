#include "estimator/measure/progress_bar.h"

#include <fmt/format.h>
#include <unistd.h>

#include <iostream>

namespace steptime {

ProgressBar::ProgressBar(std::string_view doing, std::size_t total)
    : doing_(doing), total_(total), on_terminal_(::isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (on_terminal_ && began_) std::cerr << '\n';
}

void ProgressBar::show(std::size_t done) {
  constexpr std::size_t width = 20;
  constexpr std::chrono::seconds between_log_lines{10};
  const Clock::time_point now = Clock::now();
  if (began_ && !on_terminal_ && done < total_ && now - shown_ < between_log_lines) return;
  if (!began_) began_ = now;
  shown_ = now;
  std::string line =
      fmt::format("steptime: {} [{:<{}}] {}/{}", doing_, std::string(width * done / total_, '#'), width, done, total_);
  if (done > 0 && done < total_) {
    const auto left = std::chrono::ceil<std::chrono::seconds>((now - *began_) / done * (total_ - done)).count();
    line += fmt::format(", about {}:{:02} left", left / 60, left % 60);
  }
  std::cerr << (on_terminal_ ? '\r' + line + "\x1b[K" : line + '\n') << std::flush;
}

}  // namespace steptime
