// CUDA is reached through PyTorch's device-neutral events, so this compiles without the CUDA toolkit.
#include "estimator/runner/timers.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

namespace steptime::real {
namespace {

at::Tensor cache_sized_buffer(std::int64_t bytes, c10::Device device) {
  constexpr std::int64_t least = std::int64_t{8} << 20U;
  constexpr std::int64_t most = std::int64_t{256} << 20U;
  return at::zeros({std::clamp(bytes, least, most) / 4}, at::TensorOptions(device).dtype(c10::kFloat));
}

class WallClockTimer final : public Timer {
 public:
  explicit WallClockTimer(const GpuIdentity& cpu) : cache_bytes_(cpu.l2_bytes) {}

  Sample time(const std::function<void()>& work, const SampleConditions& conditions) override {
    if (conditions.cold) {
      if (!buffer_.defined()) buffer_ = cache_sized_buffer(cache_bytes_, c10::kCPU);
      buffer_.neg_();  // a plain fill may bypass the cache
    }
    const Seconds start = now();
    work();
    const Seconds time = now() - start;
    return {.device = time, .host = time};
  }

  [[nodiscard]] Seconds resolution() const override { return Microseconds{10}; }

 private:
  std::int64_t cache_bytes_;
  at::Tensor buffer_;
};

// The stream is held by a kernel that spins for a set time. Unlike one that waits for the host, it cannot deadlock
// with an operator that synchronises, and its duration gives the GPU's real clock.
class EventTimer final : public Timer {
 public:
  EventTimer(const GpuIdentity& gpu, Spin spin)
      : spin_(spin),
        cycles_per_second_((gpu.clock_mhz > 0 ? gpu.clock_mhz : usual_clock_mhz) * 1e6),
        stream_(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(c10::Device(c10::kCUDA, 0))),
        buffer_(cache_sized_buffer(2 * gpu.l2_bytes, stream_.device())) {
    constexpr int trials = 9;
    std::vector<Seconds> empty(trials);
    std::ranges::generate(empty, [&] { return interval([] {}, {.cold = true, .hold = Milliseconds{1}}).device; });
    overhead_ = median(empty);
  }

  Sample time(const std::function<void()>& work, const SampleConditions& conditions) override {
    Sample sample = interval(work, conditions);
    sample.device = std::max(sample.device - overhead_, resolution());
    return sample;
  }

  [[nodiscard]] Seconds resolution() const override { return Microseconds{0.5}; }

 private:
  static constexpr int usual_clock_mhz = 1700;
  // BACKEND_DEFAULT in older versions of torch, and TIMING in newer ones.
  static constexpr auto with_timing = static_cast<c10::EventFlag>(1);

  Sample interval(const std::function<void()>& work, const SampleConditions& conditions) {
    const double cycles = conditions.hold.count() * cycles_per_second_;
    if (conditions.cold) buffer_.zero_();
    if (cycles > 0) {
      held_.record(stream_);
      spin_(static_cast<std::int64_t>(cycles));
    }
    start_.record(stream_);
    const Seconds called = now();
    work();
    Sample sample{.host = now() - called};
    stop_.record(stream_);
    sample.launch_hidden = !start_.query();
    stop_.synchronize();
    sample.device = Milliseconds{start_.elapsedTime(stop_)};
    if (cycles > 0) sample.clock_mhz = cycles / std::max(held_.elapsedTime(start_) * 1000, 1.0);
    return sample;
  }

  Spin spin_;
  double cycles_per_second_;
  c10::Stream stream_;
  at::Tensor buffer_;
  c10::Event held_{c10::kCUDA, with_timing};
  c10::Event start_{c10::kCUDA, with_timing};
  c10::Event stop_{c10::kCUDA, with_timing};
  Seconds overhead_{};  // between two events with nothing in between
};

}  // namespace

std::unique_ptr<Timer> wall_clock_timer(const GpuIdentity& cpu) { return std::make_unique<WallClockTimer>(cpu); }

std::unique_ptr<Timer> event_timer(const GpuIdentity& gpu, Spin spin) {
  return std::make_unique<EventTimer>(gpu, spin);
}

void synchronize(c10::Device device) {
  if (device.is_cuda()) c10::impl::VirtualGuardImpl(c10::kCUDA).synchronizeDevice(device.index());
}

}  // namespace steptime::real
