#include "estimator/timeline/meetings.h"

#include <algorithm>

#include "estimator/timeline/launches.h"
#include "tracer/format/ranks.h"

namespace steptime {
namespace {

std::int64_t first_exchange(const Trace& trace, std::size_t rank, const std::string& channel) {
  const FirstExchanges& firsts = rank == 0 ? trace.first_exchanges : trace.other_ranks[rank - 1].first_exchanges;
  const auto found = firsts.find(channel);
  return found == firsts.end() ? 0 : found->second;
}

}  // namespace

std::vector<std::span<const Step>> steps_in_line(const Trace& trace) {
  const std::vector<const std::vector<Step>*> all = steps_by_rank(trace);
  const bool line_up = std::ranges::all_of(all, [&](const std::vector<Step>* steps) {
    return steps->size() == trace.steps.size() && are_consecutive(*steps);
  });
  std::vector<std::span<const Step>> played;
  played.reserve(all.size());
  for (const std::vector<Step>* steps : all)
    played.push_back(line_up ? std::span(*steps) : std::span(&usual_step(*steps), 1));
  return played;
}

Meetings::Meetings(const Trace& trace) : channel_by_operator_(trace.operators.size(), -1) {
  std::vector<std::string> names(trace.operators.size());
  std::ranges::transform(trace.operators, names.begin(), channel_of);
  std::map<std::string, std::map<std::size_t, std::int64_t>> uses;  // by rank
  const std::vector<std::span<const Step>> played = steps_in_line(trace);
  for (std::size_t rank = 0; rank < played.size(); ++rank) {
    for (const Step& step : played[rank]) {
      for (const Launch& launch : launches_in(step)) {
        if (!names[launch.op].empty()) ++uses[names[launch.op]][rank];
      }
    }
  }
  for (const auto& [name, counts] : uses) {
    if (counts.size() < 2) continue;
    const std::int64_t count = counts.begin()->second;
    if (std::ranges::any_of(counts, [&](const auto& entry) { return entry.second != count; })) {
      unmatched_.push_back(name);
      continue;
    }
    for (std::size_t op = 0; op < names.size(); ++op) {
      if (names[op] == name) channel_by_operator_[op] = static_cast<int>(channels_.size());
    }
    // Ranks end their steps at most one apart.
    const std::int64_t each_step = std::max<std::int64_t>(count / std::ssize(played[0]), 1);
    const std::int64_t origin = first_exchange(trace, counts.begin()->first, name);
    Channel& channel = channels_.emplace_back();
    for (const auto& entry : counts)
      channel.next[entry.first] = std::clamp(first_exchange(trace, entry.first, name) - origin, -each_step, each_step);
  }
}

Meetings::Ticket Meetings::arrive(std::size_t rank, int op, Seconds time) {
  Channel& channel = channels_[channel_by_operator_[op]];
  const std::int64_t number = channel.next[rank]++;
  channel.latest[number] = std::max(channel.latest[number], time);
  return {.channel = channel_by_operator_[op], .number = number};
}

std::optional<Seconds> Meetings::last_arrival(Ticket ticket) const {
  const Channel& channel = channels_[ticket.channel];
  if (std::ranges::any_of(channel.next, [&](const auto& entry) { return entry.second <= ticket.number; }))
    return std::nullopt;
  return channel.latest.at(ticket.number);
}

void Meetings::leave(std::size_t rank) {
  for (Channel& channel : channels_) channel.next.erase(rank);
}

}  // namespace steptime
