// One process on the timeline: its host launches kernels onto streams, and waits for them. Advice plays
// traces that lack operators, so the timeline reads Trace::operators only to match ranks and on a TPU.
#pragma once

#include "estimator/timeline/gpu_queue.h"
#include "estimator/timeline/rank_link.h"
#include "estimator/timeline/sm_sharing.h"

namespace steptime {

class Player {
 public:
  // `steps` are this process's own. Without a `link` it waits for no other rank.
  Player(const Trace& trace, std::span<const Step> steps, std::span<const OperatorCost> costs, const HostModel& model,
         RankLink* link = nullptr);

  void begin(const Step& step, Schedule* schedule = nullptr);
  // Plays on until the step ends, and then returns true, or until it needs a time that another rank has yet to give.
  bool advance();
  StepTiming end();

  [[nodiscard]] std::size_t position() const { return event_; }
  // How far the host is ahead of the GPU.
  [[nodiscard]] Seconds lead() const { return now_.frontier() - now_.host; }

 private:
  void work_on_host(Seconds time);
  void wait_until(Seconds time);
  Seconds share_sms(const KernelCost& kernel, int stream, int main_stream, Seconds start);
  Seconds enqueue(const KernelCost& kernel, const Launch& launch);
  void add_span(std::size_t kernel, Seconds host_start, Seconds host_end, Seconds start, Seconds end);
  void launch_kernel(const Launch& launch, std::size_t index);

  void apply(const Launch& launch);
  void apply(const HostSync& sync);
  void apply(const TokenMark& mark);
  void apply(const EventRecord& record) { now_.events[record.event] = now_.streams[record.stream]; }
  void apply(const EventWait& wait);
  void apply(const Allocate& /*served from the allocator's cache*/) {}
  void apply(const Free& /*likewise*/) {}

  const Trace& trace_;
  std::span<const OperatorCost> costs_;
  HostModel model_;
  RankLink* link_;
  std::optional<int> main_stream_;  // only where each of several GPUs has a process of its own

  Progress now_;
  std::map<int, GpuQueue> queues_;  // by device
  SmSharing sharing_;
  const Step* step_ = nullptr;
  std::size_t event_ = 0;
  int module_ = 0;
  Seconds last_token_{};
};

}  // namespace steptime
