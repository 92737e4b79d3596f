// One GPU on the timeline: its engines, and the driver's queue of launches that have not ended yet.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>

#include "steptime/cost.h"

namespace steptime {

class GpuQueue {
 public:
  // When the engine or link that this kernel needs has finished its earlier work.
  [[nodiscard]] Seconds& engine_free(const KernelCost& kernel) {
    return engines_.at(static_cast<std::size_t>(kernel.engine) + kernel.link);
  }

  // The first time from `now` on at which fewer than `depth` launches are in the queue.
  [[nodiscard]] Seconds room_from(Seconds now, double depth) {
    while (!entries_.empty() && (entries_.front().end <= now || launches_ >= depth)) {
      Entry& oldest = entries_.front();
      if (oldest.launches == 1 || oldest.end <= now) {
        now = std::max(now, oldest.end);
        launches_ -= oldest.launches;
        entries_.pop_front();
        continue;
      }
      // An entry's launches end one by one, and each makes room.
      const double ended = std::min(oldest.launches, std::floor(launches_) - depth + 1);
      oldest.start += (oldest.end - oldest.start) * (ended / oldest.launches);
      now = std::max(now, oldest.start);
      oldest.launches -= ended;
      launches_ -= ended;
      if (oldest.launches <= 0) entries_.pop_front();
    }
    return now;
  }

  void push(Seconds start, Seconds end, double launches) {
    entries_.push_back({.start = start, .end = end, .launches = launches});
    launches_ += launches;
  }

 private:
  struct Entry {
    Seconds start;
    Seconds end;
    double launches;
  };

  std::array<Seconds, 6> engines_{};  // the SMs, two copy engines, and three kinds of link
  std::deque<Entry> entries_;
  double launches_ = 0;
};

}  // namespace steptime
