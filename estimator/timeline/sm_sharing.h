// How much the main stream's kernels are slowed by what other streams run beside them.
#pragma once

#include <deque>

#include "steptime/units.h"

namespace steptime {

// The timeline meets kernels in the host's order, which for different streams is not the GPU's. So a kernel on a side
// stream may overlap main kernels that were placed before it, and others that are placed after it.
class SmSharing {
 public:
  // Places work that takes this share of the SMs. Returns the time that main kernels already placed lose to it.
  Seconds add_side(Seconds start, Seconds end, double share);
  // Places a main kernel, and returns when it ends.
  Seconds add_main(Seconds start, Seconds duration);
  // Nothing will start before this any more.
  void forget_before(Seconds time);

 private:
  struct Span {
    Seconds start;
    Seconds end;
    double share = 1;
  };

  std::deque<Span> main_;  // in order
  std::deque<Span> side_;  // those that reach past the main kernels
};

}  // namespace steptime
