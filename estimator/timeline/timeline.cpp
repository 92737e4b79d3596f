#include "steptime/timeline.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <optional>
#include <utility>

#include "estimator/timeline/sm_sharing.h"

namespace steptime {
namespace {

int busiest_stream(const Trace& trace) {
  std::map<int, int> launches{{0, 0}};
  for (const Event& event : usual_step(trace.steps).events) {
    if (const auto* launch = std::get_if<Launch>(&event)) ++launches[launch->stream];
  }
  return std::ranges::max_element(launches, {}, &std::pair<const int, int>::second)->first;
}

class Timeline {
 public:
  Timeline(const Trace& trace, std::span<const OperatorCost> costs, const HostModel& model)
      : trace_(trace), costs_(costs), model_(model) {
    if (trace.world.gpus > 1 && !trace.steps.empty()) main_stream_ = busiest_stream(trace);
  }

  StepTiming run(const Step& step, Schedule* schedule = nullptr) {
    schedule_ = schedule;
    timing_ = {};
    timing_.waits.resize(trace_.sync_sites.size());
    busy_.clear();
    step_start_ = frontier();
    for (const Event& event : step.events) {
      if (std::holds_alternative<Allocate>(event) || std::holds_alternative<Free>(event)) continue;  // most of them
      event_ = static_cast<std::size_t>(&event - step.events.data());
      std::visit([this](const auto& e) { apply(e); }, event);
    }
    timing_.step = frontier() - step_start_;
    timing_.gpu_busy = busy_time();
    return timing_;
  }

  // How far the host is ahead of the GPU.
  [[nodiscard]] Seconds lead() const { return std::max(gpu_done_ - host_, Seconds{}); }

 private:
  struct InFlight {
    Seconds start;
    Seconds end;
    double launches;
  };

  // When everything so far is done. Whatever moves it on is what the step is waiting for.
  [[nodiscard]] Seconds frontier() const { return std::max(host_, gpu_done_); }

  void work_on_host(Seconds time) {
    host_ += time;
    timing_.host += time;
  }

  void wait_until(Seconds time) {
    host_ = std::max(host_, time) + model_.wake_up;
    ++timing_.host_syncs;
  }

  void wait_for_room_in_queue() {
    while (!queue_.empty() && (queue_.front().end <= host_ || queued_ >= static_cast<double>(model_.queue_depth))) {
      InFlight& oldest = queue_.front();
      if (oldest.launches == 1 || oldest.end <= host_) {
        host_ = std::max(host_, oldest.end);
        queued_ -= oldest.launches;
        queue_.pop_front();
        continue;
      }
      // Room comes as each of an entry's launches ends, and not only with its last.
      const double surplus = std::floor(queued_) - static_cast<double>(model_.queue_depth) + 1;
      const double ended = std::min(oldest.launches, surplus);
      oldest.start += (oldest.end - oldest.start) * (ended / oldest.launches);
      host_ = std::max(host_, oldest.start);
      oldest.launches -= ended;
      queued_ -= ended;
      if (oldest.launches <= 0) queue_.pop_front();
    }
  }

  // Among several GPUs, side streams wait for collectives, and must neither hold up the main one nor queue behind it.
  // Returns when the kernel ends.
  Seconds share_sms(const KernelCost& kernel, int stream, int main_stream, Seconds start) {
    const Seconds total = kernel.total();
    sharing_.forget_before(host_);
    if (stream == main_stream && kernel.engine == Engine::compute) return sharing_.add_main(start, total);
    const Seconds lost = sharing_.add_side(start, start + total, kernel.engine == Engine::links ? kernel.sm_share : 1);
    if (lost > Seconds{}) {
      Seconds& main_free = streams_[main_stream];
      busy_.emplace_back(main_free, main_free + lost);
      gpu_done_ = std::max(gpu_done_, main_free += lost);
    }
    return start + total;
  }

  // Returns when the kernel starts.
  Seconds enqueue(const KernelCost& kernel, int stream, GraphPart graph) {
    if (graph != GraphPart::later) wait_for_room_in_queue();
    Seconds total = kernel.total();
    Seconds& stream_free = streams_[stream];
    Seconds& engine_free = engines_.at(static_cast<std::size_t>(kernel.engine));
    const bool shares = main_stream_ && (kernel.engine == Engine::compute || kernel.engine == Engine::links);
    const bool queues = !shares || kernel.engine == Engine::links;
    const Seconds start = std::max({host_, stream_free + model_.kernel_gap, queues ? engine_free : Seconds{}});
    if (shares) total = share_sms(kernel, stream, *main_stream_, start) - start;
    const double further = std::max(kernel.launches - 1, 0.0);
    work_on_host((graph == GraphPart::none ? model_.further_launch : model_.graph_node) * further);
    Seconds end = start + total + model_.kernel_gap * further;
    if (further > 0) end = std::max(end, host_ + total / kernel.launches);  // the last launch comes late
    if (kernel.occupies_host) work_on_host(kernel.transfer);
    if (model_.runs_kernels) {
      work_on_host(end - host_);
    } else if (model_.blocking_launches && graph == GraphPart::none) {
      end = start + total + (model_.further_launch + model_.wake_up) * further;
      wait_until(end);
      timing_.host_syncs += static_cast<int>(std::min(further, 1e6));
    }
    stream_free = engine_free = end;
    gpu_done_ = std::max(gpu_done_, end);
    busy_.emplace_back(start, start + total);
    if (graph == GraphPart::later) return start;  // a graph takes one place in the queue
    queue_.push_back({.start = start, .end = end, .launches = std::max(kernel.launches, 1.0)});
    queued_ += queue_.back().launches;
    return start;
  }

  void run_on_host(const KernelCost& kernel, std::size_t index) {
    const Seconds start = host_ - step_start_;
    work_on_host(kernel.total());
    const Seconds end = host_ - step_start_;
    if (schedule_ == nullptr) return;
    schedule_->kernels.push_back(
        {.event = event_, .kernel = index, .host_start = start, .host_end = end, .start = end, .end = end});
  }

  void apply(const Launch& launch) {
    const Seconds before = frontier();
    work_on_host(model_.call * launch.host_calls);
    if (launch.graph == GraphPart::first) work_on_host(model_.graph_launch);
    const std::vector<KernelCost>& kernels = costs_[launch.op].kernels;
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      if (kernels[i].engine == Engine::host) {
        run_on_host(kernels[i], i);
        continue;
      }
      Seconds host_time = i == 0 ? model_.launch + costs_[launch.op].host : model_.further_launch;
      if (launch.graph != GraphPart::none) host_time = model_.graph_node;
      work_on_host(host_time);
      const Seconds enqueued = host_ - step_start_;
      const Seconds start = enqueue(kernels[i], launch.stream, launch.graph) - step_start_;
      if (schedule_ == nullptr) continue;
      schedule_->kernels.push_back({.event = event_,
                                    .kernel = i,
                                    .host_start = enqueued - host_time,
                                    .host_end = enqueued,
                                    .start = start,
                                    .end = streams_[launch.stream] - step_start_});
    }
    timing_.phases.at(static_cast<std::size_t>(launch.phase)) += frontier() - before;
  }

  void apply(const HostSync& sync) {
    const Seconds before = frontier();
    const Seconds host_before = host_;
    if (sync.event != HostSync::no_event) {
      wait_until(events_[sync.event]);
    } else {
      wait_until(sync.stream == HostSync::all_streams ? gpu_done_ : streams_[sync.stream]);
    }
    timing_.waits.at(sync.site) += host_ - host_before;
    if (schedule_ != nullptr)
      schedule_->waits.push_back({.event = event_, .start = host_before - step_start_, .end = host_ - step_start_});
    timing_.phases.at(static_cast<std::size_t>(sync.phase)) += frontier() - before;
  }

  void apply(const TokenMark& mark) {
    const Seconds elapsed = frontier() - std::exchange(last_token_, frontier());
    GenerationTiming& generation = timing_.generation;
    if (mark.token == 1) {
      ++generation.calls;
      generation.prefill += elapsed;
    } else if (mark.token > 1) {
      ++generation.later_tokens;
      generation.decode += elapsed;
    }
  }

  void apply(const EventRecord& record) { events_[record.event] = streams_[record.stream]; }
  void apply(const EventWait& wait) { streams_[wait.stream] = std::max(streams_[wait.stream], events_[wait.event]); }
  void apply(const Allocate& /*served from the allocator's cache*/) {}
  void apply(const Free& /*likewise*/) {}

  Seconds busy_time() {
    if (!std::ranges::is_sorted(busy_)) std::ranges::sort(busy_);
    Seconds total{};
    Seconds covered{};
    for (const auto& [start, end] : busy_) {
      total += std::max(end - std::max(start, covered), Seconds{});
      covered = std::max(covered, end);
    }
    return total;
  }

  const Trace& trace_;
  std::span<const OperatorCost> costs_;
  HostModel model_;
  Seconds host_{};
  Seconds gpu_done_{};
  Seconds last_token_{};
  std::map<int, Seconds> streams_;
  std::map<int, Seconds> events_;
  std::array<Seconds, 4> engines_{};  // when each is free
  std::optional<int> main_stream_;    // only among several GPUs
  SmSharing sharing_;
  std::deque<InFlight> queue_;
  double queued_ = 0;
  std::vector<std::pair<Seconds, Seconds>> busy_;
  StepTiming timing_;
  Seconds step_start_{};
  std::size_t event_ = 0;
  Schedule* schedule_ = nullptr;
};

std::vector<StepTiming> settle(Timeline& timeline, std::span<const Step> steps) {
  // The first round starts on an idle GPU, and the host's lead builds up over the next ones.
  constexpr int most_rounds = 8;
  constexpr double tolerance = 1e-4;
  std::vector<StepTiming> timings(steps.size());
  Seconds previous{};
  for (int round = 0; round < most_rounds; ++round) {
    const Seconds lead = timeline.lead();
    Seconds total{};
    for (std::size_t i = 0; i < timings.size(); ++i) {
      timings[i] = timeline.run(steps[i]);
      total += timings[i].step;
    }
    if (std::chrono::abs(timeline.lead() - lead) <= total * 1e-9) break;  // the next round would begin as this one did
    if (std::chrono::abs(total - std::exchange(previous, total)) <= total * tolerance) break;
  }
  return timings;
}

}  // namespace

// Steps that were picked from a run settle each on its own: a rare one's backlog must not hide a common one's host.
std::vector<StepTiming> simulate(const Trace& trace, std::span<const OperatorCost> costs, const HostModel& host) {
  const std::size_t together = are_consecutive(trace.steps) ? trace.steps.size() : 1;
  std::vector<StepTiming> timings;
  for (std::size_t first = 0; first < trace.steps.size(); first += together) {
    Timeline timeline(trace, costs, host);
    std::ranges::move(settle(timeline, std::span(trace.steps).subspan(first, together)), std::back_inserter(timings));
  }
  return timings;
}

Schedule schedule(const Trace& trace, std::span<const OperatorCost> costs, const HostModel& host) {
  const Step& usual = usual_step(trace.steps);
  Timeline timeline(trace, costs, host);
  settle(timeline, are_consecutive(trace.steps) ? std::span(trace.steps) : std::span(&usual, 1));
  Schedule result;
  result.step = timeline.run(usual, &result).step;
  return result;
}

}  // namespace steptime
