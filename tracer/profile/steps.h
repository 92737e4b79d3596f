// Cuts a log into steps, and times them.
#pragma once

#include <vector>

#include "tracer/profile/event_log.h"
#include "tracer/profile/profile.h"

namespace steptime::profile {

// A step owns the GPU work that its host calls launched, however much later that ran.
struct StepWindow {
  Interval host;
  Interval correlations;           // both ends included
  Interval gpu{earliest, latest};  // narrower only where correlation ids do not settle the matter
  bool marked = true;
  bool has_operators = false;
  ProfiledStep timing;
};

[[nodiscard]] MeasuredTime measured(std::int64_t nanoseconds);

// At least one. A step that ran nothing is left out: a loop that ends on prof.step() leaves one.
[[nodiscard]] std::vector<StepWindow> find_steps(const EventLog& log);

// A long step, such as a whole file with no markers, in parts that each fit in a little memory. They share out its
// GPU work, and no call into ATen spans two.
[[nodiscard]] std::vector<StepWindow> slices_of(const EventLog& log, const StepWindow& step);

// On the main device, in order of their starts.
[[nodiscard]] std::vector<Activity> activities_of(const EventLog& log, const StepWindow& step);

}  // namespace steptime::profile
