#include "steptime/timeline.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "estimator/timeline/player.h"
#include "estimator/timeline/xla_graphs.h"

namespace steptime {
namespace {

StepTiming play(Player& player, const Step& step, Schedule* schedule = nullptr) {
  player.begin(step, schedule);
  player.advance();
  return player.end();
}

std::vector<StepTiming> play_until_steady(Player& player, std::span<const Step> steps) {
  // The first round starts on an idle GPU, and the host's lead builds up over the next ones.
  constexpr int most_rounds = 8;
  constexpr double tolerance = 1e-4;
  std::vector<StepTiming> timings(steps.size());
  Seconds previous{};
  for (int round = 0; round < most_rounds; ++round) {
    const Seconds lead = player.lead();
    Seconds total{};
    for (std::size_t i = 0; i < timings.size(); ++i) {
      timings[i] = play(player, steps[i]);
      total += timings[i].step;
    }
    if (std::chrono::abs(player.lead() - lead) <= total * 1e-9) break;  // the next round would begin as this one did
    if (std::chrono::abs(total - std::exchange(previous, total)) <= total * tolerance) break;
  }
  return timings;
}

// All traced ranks, each playing its steps round after round. The first round fills the pipeline and the second counts.
class RankPlayers {
 public:
  RankPlayers(const Trace& trace, std::span<const OperatorCost> costs, const HostModel& host, bool keeps_schedules)
      : meetings_(trace), keeps_schedules_(keeps_schedules) {
    // Where ranks end their steps at different points, the second round needs some of a third.
    const auto is_shifted = [&](const OtherRank& other) { return !other.first_exchanges.empty(); };
    rounds_ = !trace.first_exchanges.empty() || std::ranges::any_of(trace.other_ranks, is_shifted) ? 3 : 2;
    for (const std::span<const Step> steps : steps_in_line(trace)) {
      const std::size_t rank = parts_.size();
      RankLink& link = links_.emplace_back(trace, meetings_, rank);
      parts_.push_back({.player = Player(trace, steps, costs, host, &link), .steps = steps, .rank = rank});
      parts_.back().player.begin(steps[0]);
    }
    while (play_on()) {
    }
  }

  // Rank 0's, stretched to the slowest rank's step.
  [[nodiscard]] StepTiming timing(std::size_t step) const {
    step = std::min(step, parts_[0].timings.size() - 1);
    StepTiming timing = parts_[0].timings[step];
    for (const Part& part : parts_) timing.step = std::max(timing.step, part.timings[step].step);
    for (const Part& part : parts_) {
      const StepTiming& own = part.timings[step];
      timing.gpus.push_back({.busy = own.gpu_busy, .bubble = own.bubble + (timing.step - own.step)});
    }
    timing.phases[0] += timing.gpus[0].bubble - timing.bubble;
    timing.bubble = timing.gpus[0].bubble;
    return timing;
  }

  [[nodiscard]] std::vector<Schedule> schedules() && {
    const Seconds origin = parts_[0].schedule.start;
    std::vector<Schedule> all;
    for (Part& part : parts_) all.emplace_back(std::move(part.schedule)).start -= origin;
    return all;
  }

 private:
  struct Part {
    Player player;
    std::span<const Step> steps;
    std::size_t rank = 0;
    std::size_t played = 0;
    std::vector<StepTiming> timings{};
    Schedule schedule{};
  };

  [[nodiscard]] bool is_playing(const Part& part) const { return part.played < rounds_ * part.steps.size(); }

  // Returns whether the rank got any further.
  bool advance(Part& part) {
    const std::size_t count = part.steps.size();
    const std::pair before(part.played, part.player.position());
    while (is_playing(part) && part.player.advance()) {
      StepTiming timing = part.player.end();
      if (part.played++ / count == 1) part.timings.push_back(std::move(timing));
      const Step& next = part.steps[part.played % count];
      const bool is_shown = keeps_schedules_ && part.played / count == 1 && &next == &usual_step(part.steps);
      if (is_playing(part)) {
        part.player.begin(next, is_shown ? &part.schedule : nullptr);
      } else {
        meetings_.leave(part.rank);
      }
    }
    return before != std::pair(part.played, part.player.position());
  }

  // A rank stops at the first time that it cannot know yet, though its real host would go on. So all ranks may stop
  // where no real run would, and a sender is then let go ahead; a true deadlock has already ended the tracing.
  // Each rank gets two turns, because one that merely arrives at a meeting does not move, yet may release another.
  bool play_on() {
    bool has_moved = false;
    for (int turn = 0; turn < 2; ++turn) {
      for (Part& part : parts_) has_moved = advance(part) || has_moved;
    }
    if (has_moved) return true;
    const auto order = [&](const Part& part) {
      return std::pair(!is_playing(part), links_[part.rank].waits_to_receive());
    };
    const Part& first = *std::ranges::min_element(parts_, {}, order);
    links_[first.rank].stop_waiting();
    return is_playing(first);
  }

  Meetings meetings_;
  bool keeps_schedules_;
  std::size_t rounds_;
  std::deque<RankLink> links_;
  std::deque<Part> parts_;
};

// Steps that were picked from a run are each played alone: a rare one's backlog must not hide a common one's host.
std::vector<StepTiming> play_steps(const Trace& trace, std::span<const OperatorCost> costs, const HostModel& host) {
  std::vector<StepTiming> timings;
  if (!trace.other_ranks.empty()) {
    const RankPlayers ranks(trace, costs, host, /*keeps_schedules=*/false);
    for (std::size_t step = 0; step < trace.steps.size(); ++step) timings.push_back(ranks.timing(step));
    return timings;
  }
  const std::size_t together = are_consecutive(trace.steps) ? trace.steps.size() : 1;
  for (std::size_t first = 0; first < trace.steps.size(); first += together) {
    Player player(trace, trace.steps, costs, host);
    std::ranges::move(play_until_steady(player, std::span(trace.steps).subspan(first, together)),
                      std::back_inserter(timings));
  }
  return timings;
}

std::vector<Schedule> play_usual_step(const Trace& trace, std::span<const OperatorCost> costs, const HostModel& host) {
  if (!trace.other_ranks.empty()) return RankPlayers(trace, costs, host, /*keeps_schedules=*/true).schedules();
  const Step& usual = usual_step(trace.steps);
  Player player(trace, trace.steps, costs, host);
  play_until_steady(player, are_consecutive(trace.steps) ? std::span(trace.steps) : std::span(&usual, 1));
  std::vector<Schedule> only(1);
  play(player, usual, only.data());
  only[0].start = {};
  return only;
}

}  // namespace

std::vector<StepTiming> simulate(const Trace& trace, std::span<const OperatorCost> costs, const HostModel& host) {
  if (!host.gathers_graphs) return play_steps(trace, costs, host);
  const XlaGraphs graphs(trace, costs, host);
  std::vector<StepTiming> timings = play_steps(graphs.trace, graphs.costs, host);
  for (StepTiming& timing : timings) timing.waits.resize(trace.sync_sites.size());
  return timings;
}

std::vector<Schedule> schedules(const Trace& trace, std::span<const OperatorCost> costs, const HostModel& host) {
  if (!host.gathers_graphs) return play_usual_step(trace, costs, host);
  const XlaGraphs graphs(trace, costs, host);
  return {graphs.in_traced_order(play_usual_step(graphs.trace, graphs.costs, host).at(0))};
}

}  // namespace steptime
