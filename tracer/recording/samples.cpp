// How many samples and tokens a step holds: by what its loader served, else by what its model consumed.
#include <algorithm>

#include "tracer/recording/recorder.h"

namespace steptime {
namespace {

std::int64_t median_of(std::vector<std::int64_t> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

std::span<const Recorder::TopLevelCall> Recorder::calls_between(std::size_t begin, std::size_t end) const {
  const auto from = [&](std::size_t position) {
    return std::ranges::lower_bound(top_level_calls_, position, {},
                                    [](const TopLevelCall& call) { return call.progress.events; });
  };
  return {from(begin), from(end)};
}

// The first model's, once for each backward pass; in a pipeline, where those come later, for each call. Passes without
// gradients count only in a step that has no others.
std::int64_t Recorder::consumed_between(std::size_t begin, std::size_t end, bool accumulates,
                                        std::int64_t TopLevelCall::* amount) const {
  const std::span<const TopLevelCall> calls = calls_between(begin, end);
  const bool trains = std::ranges::any_of(
      calls, [&](const TopLevelCall& c) { return c.with_gradients && std::max(c.samples, c.*amount) > 0; });
  const TopLevelCall* first = nullptr;
  std::int64_t total = 0;
  bool follows_backward = false;
  for (const TopLevelCall& call : calls) {
    follows_backward = follows_backward || call.follows_backward;
    if (call.*amount == 0 || (trains && !call.with_gradients)) continue;
    if (first == nullptr) first = &call;
    if (call.module != first->module) continue;
    if (&call == first || has_traced_peers_ || (accumulates && follows_backward)) total += call.*amount;
    follows_backward = false;
  }
  return total;
}

// 0 where the loaders do not say, or agree with the model, which also knows each step's own. Medians pass over
// validation, and over a wrapper that fetches ahead.
std::int64_t Recorder::loaded_samples(std::span<const Progress> edges, bool accumulates) const {
  std::vector<std::int64_t> served;
  std::vector<std::int64_t> consumed;
  bool batches_itself = true;
  auto batch = std::ranges::lower_bound(batches_, edges.front().events, {}, &Batch::position);
  for (std::size_t step = 0; step + 1 < edges.size(); ++step) {
    std::vector<std::int64_t> by_loader(header_.data_loaders.size() + 1);
    for (; batch != batches_.end() && batch->position < edges[step + 1].events; ++batch) {
      by_loader[batch->loader] += batch->samples;
      batches_itself = batches_itself && batch->samples <= 1;
    }
    served.push_back(std::ranges::max(by_loader));
    consumed.push_back(consumed_between(edges[step].events, edges[step + 1].events, accumulates));
  }
  const std::int64_t by_loader = median_of(std::move(served));
  const std::int64_t by_model = median_of(std::move(consumed));
  // A dataset whose items are whole batches is served one at a time, and rank 0 may load for all ranks.
  const bool is_misleading = by_model > 0 && (batches_itself || by_loader == by_model * header_.world.gpus);
  return is_misleading || 10 * std::abs(by_loader - by_model) <= by_model ? 0 : by_loader;
}

}  // namespace steptime
