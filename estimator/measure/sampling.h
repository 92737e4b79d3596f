// How often an operator is run, and when that is enough. Free of LibTorch: the device is behind Timer.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "steptime/units.h"

namespace steptime {

// Interpolated; 0 for no values.
[[nodiscard]] Seconds quantile(std::vector<Seconds> values, double share);
[[nodiscard]] inline Seconds median(const std::vector<Seconds>& values) { return quantile(values, 0.5); }

struct Sample {
  Seconds device{};
  Seconds host{};             // until the call returned
  bool launch_hidden = true;  // all was queued before the device began
  double clock_mhz = 0;       // 0 where unknown
};

struct SampleConditions {
  bool cold = false;  // the last cache is overwritten first
  Seconds hold{};     // a device with a queue is kept busy for this long first, while the host fills it
};

class Timer {
 public:
  Timer() = default;
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  virtual ~Timer() = default;

  [[nodiscard]] virtual Sample time(const std::function<void()>& work, const SampleConditions& conditions) = 0;
  [[nodiscard]] virtual Seconds resolution() const = 0;  // a smaller spread is not worth more samples
  [[nodiscard]] virtual Seconds now() const;
  virtual void rest(Seconds time);
};

struct Workload {
  std::function<void()> run;
  std::function<void()> restore = [] {};  // the inputs that run() changed
};

struct SamplingPlan {
  bool once = false;           // only to see that it runs
  Seconds sustain{};           // if given, it runs back to back for this long, and the later half counts
  double rated_clock_mhz = 0;  // samples at under three quarters of this are dropped
};

// One operator's times for a call, and the evidence for them. A failure has a reason and no time.
struct Timing {
  std::string failure;
  std::vector<Seconds> warm;
  std::vector<Seconds> cold;
  Seconds host{};
  int calls_per_warm_sample = 1;
  std::string ending;  // why sampling stopped: "steady", "time", "count" or "once"
  bool launch_hidden = true;
  double clock_mhz = 0;
  int throttled = 0;   // samples dropped
  std::string inputs;  // how its indices were drawn

  bool operator==(const Timing&) const = default;
};

[[nodiscard]] Timing sample_timing(Timer& timer, const Workload& workload, const SamplingPlan& plan);

// One line of JSON, as in a file of benchmarks.
[[nodiscard]] std::string timing_to_json(const Timing& timing);
[[nodiscard]] Timing timing_from_json(const std::string& text);

}  // namespace steptime
