// One rank's link to the other traced ranks: it holds back the streams that wait for their messages and collectives.
#pragma once

#include "estimator/timeline/meetings.h"
#include "estimator/timeline/progress.h"

namespace steptime {

class RankLink {
 public:
  // `rank` is a place among the traced ranks.
  RankLink(const Trace& trace, Meetings& meetings, std::size_t rank)
      : trace_(trace), meetings_(meetings), rank_(rank) {}

  // Moves the streams and CUDA events that `event` depends on to when the other ranks release them. Returns false if
  // one of those ranks has not been played that far yet.
  [[nodiscard]] bool catch_up(const Event& event, Progress& progress);

  // Whether the launch is a send or a receive whose other end was traced.
  [[nodiscard]] bool carries(const Launch& launch) const;
  // The message starts when both ends have posted it. Its span is the last in the schedule, if there is one.
  void post(const Launch& launch, Seconds posted, Seconds duration, const Progress& progress);

  [[nodiscard]] bool waits_to_receive() const { return waits_to_receive_; }
  // Takes the other ranks to be on time at the meeting that holds this one up.
  void stop_waiting() { stops_waiting_ = true; }

 private:
  struct Message {
    Meetings::Ticket ticket;
    Seconds posted;
    Seconds duration;
    Phase phase = Phase::forward;
    bool is_received = false;
    Schedule* schedule = nullptr;
    std::size_t span = 0;
    std::optional<Seconds> end{};
  };
  // By stream or CUDA event: the index of the message that it comes after.
  using Pending = std::map<int, std::size_t>;

  [[nodiscard]] std::optional<Seconds> start_of(Meetings::Ticket ticket, Seconds own_arrival, Progress& progress);
  [[nodiscard]] std::optional<Seconds> end_of(Message& message, Progress& progress);
  [[nodiscard]] bool release(Pending& pending, std::map<int, Seconds>& times, int key, Progress& progress);
  [[nodiscard]] bool meet_at_collective(const Launch& launch, Progress& progress);

  const Trace& trace_;
  Meetings& meetings_;
  std::size_t rank_;
  std::vector<Message> messages_;
  Pending pending_streams_;
  Pending pending_events_;
  std::optional<Meetings::Ticket> collective_;  // the one at which this rank has arrived and waits
  bool waits_to_receive_ = false;
  bool stops_waiting_ = false;
};

}  // namespace steptime
