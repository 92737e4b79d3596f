#include "tracer/recording/batch_ledger.h"

#include <algorithm>
#include <utility>

namespace steptime {

void BatchLedger::add(const DataLoading& loader, Batch batch) {
  const auto same = [&](const DataLoading& other) {
    return other.location == loader.location && other.workers == loader.workers;
  };
  batch.loader = static_cast<int>(std::ranges::find_if(loaders_, same) - loaders_.begin());
  if (batch.loader == std::ssize(loaders_)) loaders_.emplace_back();
  loaders_[batch.loader] = loader;
  batches_.push_back(batch);
}

std::span<const BatchLedger::Batch> BatchLedger::between(std::size_t begin, std::size_t end) const {
  return {std::ranges::lower_bound(batches_, begin, {}, &Batch::position),
          std::ranges::lower_bound(batches_, end, {}, &Batch::position)};
}

std::vector<DataLoading> BatchLedger::loaders_of(std::span<const Progress> edges) const {
  std::vector<DataLoading> loaders = loaders_;
  for (const Batch& batch : between(edges.front().events, edges.back().events))
    ++loaders[batch.loader].batches_per_step;
  for (DataLoading& loader : loaders) loader.batches_per_step /= static_cast<double>(edges.size() - 1);
  std::erase_if(loaders,
                [](const DataLoading& loader) { return loader.batches_per_step == 0 || loader.batch_seconds == 0; });
  return loaders;
}

std::vector<std::int64_t> BatchLedger::samples_of(std::span<const Progress> edges) const {
  std::vector<std::int64_t> samples;
  for (std::size_t step = 0; step + 1 < edges.size(); ++step) {
    std::vector<std::int64_t> by_loader(loaders_.size() + 1);
    for (const Batch& batch : between(edges[step].events, edges[step + 1].events))
      by_loader[batch.loader] += batch.samples;
    samples.push_back(std::ranges::max(by_loader));
  }
  return samples;
}

bool BatchLedger::serves_one_at_a_time(std::span<const Progress> edges) const {
  return std::ranges::all_of(between(edges.front().events, edges.back().events),
                             [](const Batch& batch) { return batch.samples <= 1; });
}

std::size_t BatchLedger::short_batches() const {
  std::size_t count = 0;
  std::map<int, std::int64_t> last;  // by loader
  for (const Batch& batch : batches_)
    count += std::exchange(last[batch.loader], batch.samples) > batch.samples && !batch.begins_epoch ? 1 : 0;
  return count;
}

// In validation, a loader is started, and passes without gradients run until a later batch comes. A rollout or a
// teacher differs: the batch that it ran on is then trained on.
bool BatchLedger::validates_between(std::size_t begin, std::size_t end, const ModuleStack& modules) const {
  return std::ranges::any_of(between(begin, end), [&](const Batch& batch) {
    if (!batch.begins_epoch) return false;
    const auto calls = modules.calls_between(batch.position, end);
    const auto trains = std::ranges::find_if(calls, [](const TopLevelCall& call) { return call.input.with_gradients; });
    if (trains == calls.begin()) return false;
    const std::size_t training_begins = trains == calls.end() ? end : trains->progress.events;
    return !between(calls.front().progress.events + 1, training_begins + 1).empty();
  });
}

}  // namespace steptime
