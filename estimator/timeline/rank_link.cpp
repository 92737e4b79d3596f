#include "estimator/timeline/rank_link.h"

#include <utility>

#include "tracer/format/overloaded.h"
#include "tracer/format/ranks.h"

namespace steptime {

bool RankLink::carries(const Launch& launch) const {
  if (!meetings_.has_meeting(launch.op)) return false;
  const std::string& name = trace_.operators[launch.op].name;
  return name == "nccl::send" || name == "nccl::recv";
}

void RankLink::post(const Launch& launch, Seconds posted, Seconds duration, const Progress& progress) {
  const Operator& op = trace_.operators[launch.op];
  const Meetings::Ticket ticket = meetings_.arrive(rank_, launch.op, posted);
  const bool is_received = op.name == "nccl::recv";
  if (!is_received && op.number("bytes") <= most_buffered_bytes) return;
  pending_streams_[launch.stream] = messages_.size();
  messages_.push_back({.ticket = ticket,
                       .posted = posted,
                       .duration = duration,
                       .phase = launch.phase,
                       .is_received = is_received,
                       .schedule = progress.schedule,
                       .span = progress.schedule != nullptr ? progress.schedule->kernels.size() - 1 : 0});
}

std::optional<Seconds> RankLink::start_of(Meetings::Ticket ticket, Seconds own_arrival, Progress& progress) {
  std::optional<Seconds> start = meetings_.last_arrival(ticket);
  if (!start && std::exchange(stops_waiting_, false)) start = own_arrival;
  if (start) progress.timing.bubble += std::max(*start - std::max(own_arrival, progress.frontier()), Seconds{});
  return start;
}

std::optional<Seconds> RankLink::end_of(Message& message, Progress& progress) {
  if (message.end) return message.end;
  waits_to_receive_ = message.is_received;
  const std::optional<Seconds> start = start_of(message.ticket, message.posted, progress);
  if (!start) return std::nullopt;
  const Seconds before = progress.frontier();
  const Seconds end = message.end.emplace(*start + message.duration);
  progress.gpu_done = std::max(progress.gpu_done, end);
  if (end > progress.step_start) progress.busy[device_of(trace_, 0)].emplace_back(*start, end);
  progress.charge_to(message.phase, before);
  if (message.schedule != nullptr) {
    message.schedule->kernels[message.span].start = *start - message.schedule->start;
    message.schedule->kernels[message.span].end = end - message.schedule->start;
  }
  return end;
}

bool RankLink::release(Pending& pending, std::map<int, Seconds>& times, int key, Progress& progress) {
  const auto found = pending.find(key);
  if (found == pending.end()) return true;
  const std::optional<Seconds> end = end_of(messages_[found->second], progress);
  if (!end) return false;
  times[key] = std::max(times[key], *end);
  pending.erase(found);
  return true;
}

bool RankLink::meet_at_collective(const Launch& launch, Progress& progress) {
  if (!meetings_.has_meeting(launch.op) || carries(launch)) return true;
  const Seconds arrival = std::max(progress.host, progress.streams[launch.stream]);
  if (!collective_) collective_ = meetings_.arrive(rank_, launch.op, arrival);
  waits_to_receive_ = false;
  const std::optional<Seconds> start = start_of(*collective_, arrival, progress);
  if (!start) return false;
  progress.streams[launch.stream] = *start;
  collective_.reset();
  return true;
}

bool RankLink::catch_up(const Event& event, Progress& progress) {
  const auto release_stream = [&](int stream) { return release(pending_streams_, progress.streams, stream, progress); };
  const auto release_event = [&](int number) { return release(pending_events_, progress.events, number, progress); };
  const Overloaded by_kind{
      [&](const Launch& launch) { return release_stream(launch.stream) && meet_at_collective(launch, progress); },
      [&](const EventWait& wait) { return release_event(wait.event); },
      [&](const EventRecord& record) {  // the event comes after the message that its stream waits for
        pending_events_.erase(record.event);
        if (pending_streams_.contains(record.stream)) pending_events_[record.event] = pending_streams_[record.stream];
        return true;
      },
      [&](const HostSync& sync) {
        if (sync.event != HostSync::no_event) return release_event(sync.event);
        if (sync.stream != HostSync::all_streams) return release_stream(sync.stream);
        while (!pending_streams_.empty()) {
          if (!release_stream(pending_streams_.begin()->first)) return false;
        }
        return true;
      },
      [](const auto&) { return true; },
  };
  return std::visit(by_kind, event);
}

}  // namespace steptime
