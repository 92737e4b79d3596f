// Judges what each block of memory holds from when it is allocated and freed.
#include <algorithm>
#include <map>
#include <utility>

#include "tracer/recording/trace_cutter.h"

namespace steptime {
namespace {

class RoleFinder {
 public:
  RoleFinder(bool trains, std::size_t steps_begin) : trains_(trains), steps_begin_(steps_begin) {}

  void allocate(Allocate& block, std::size_t position) {
    live_[block.block] = {.block = &block, .position = position};
    // A block that already has a module was judged for an earlier trace.
    if (block.module == Allocate::no_module) unused_.push_back(block.block);
  }

  // A block belongs to the first launch after its allocation.
  void launch(const Launch& launch) {
    set_in_backward(launch.phase == Phase::backward);
    for (const std::int64_t block : unused_) {
      const auto found = live_.find(block);
      if (found == live_.end()) continue;
      found->second.block->module = launch.module;
      found->second.phase = launch.phase;
      found->second.turn = turn_;
    }
    unused_.clear();
  }

  void set_in_backward(bool in_backward) {
    turn_ += static_cast<int>(std::exchange(in_backward_, in_backward) != in_backward);
  }

  void free(std::int64_t block) {
    const auto found = live_.find(block);
    if (found == live_.end()) return;
    judge(found->second, false);
    live_.erase(found);
  }

  // Returns the blocks that outlive the steps and are still of no known role, oldest first.
  std::vector<Allocate*> finish() {
    std::vector<Allocate*> unknown;
    for (const auto& [block, life] : live_) {
      judge(life, true);
      if (life.block->role == Role::other) unknown.push_back(life.block);
    }
    std::ranges::sort(unknown, {}, &Allocate::block);
    return unknown;
  }

 private:
  struct Life {
    Allocate* block = nullptr;
    std::size_t position = 0;
    std::optional<Phase> phase;
    int turn = 0;
  };

  void judge(const Life& life, bool survives) const {
    if (!life.phase) return;
    Allocate& block = *life.block;
    const bool outlives_its_pass = survives || turn_ > life.turn;
    if (life.phase == Phase::optimizer) {
      block.role = survives ? Role::optimizer_state : Role::temporary;
    } else if (life.phase == Phase::backward) {
      const bool recomputed = block.role == Role::activation;
      if (!recomputed) block.role = outlives_its_pass ? Role::gradient : Role::temporary;
    } else if (survives && life.position < steps_begin_) {
      block.role = Role::other;
    } else {
      block.role = outlives_its_pass || !trains_ ? Role::activation : Role::temporary;
    }
  }

  bool trains_;
  std::size_t steps_begin_;
  std::unordered_map<std::int64_t, Life> live_;
  std::vector<std::int64_t> unused_;
  bool in_backward_ = false;
  int turn_ = 0;  // counts each start and each end of a backward pass
};

// Where nothing names the parameters, as in C++, each is a lasting block with the size of a gradient.
void find_parameters(const std::vector<Allocate*>& lasting, std::multimap<std::int64_t, int> gradients) {
  for (Allocate* block : lasting) {
    const auto gradient = gradients.find(block->bytes);
    if (gradient == gradients.end()) continue;
    block->role = Role::parameter;
    block->module = gradient->second;
    gradients.erase(gradient);
  }
}

}  // namespace

void assign_roles(RunLog& log, std::size_t begin, std::size_t end) {
  const auto is_backward = [](const Event& event) {
    return std::holds_alternative<Launch>(event) && std::get<Launch>(event).phase == Phase::backward;
  };
  std::span<const LogBoundary> boundaries = log.boundaries;
  RoleFinder finder(std::ranges::any_of(log.events, is_backward), begin);
  for (std::size_t i = 0; i < end; ++i) {
    for (; !boundaries.empty() && boundaries.front().position <= i; boundaries = boundaries.subspan(1))
      finder.set_in_backward(false);
    if (auto* allocation = std::get_if<Allocate>(&log.events[i])) {
      finder.allocate(*allocation, i);
    } else if (const auto* launch = std::get_if<Launch>(&log.events[i])) {
      finder.launch(*launch);
    } else if (const auto* release = as_block_free(log.events[i])) {
      finder.free(release->block);
    }
  }
  const std::vector<Allocate*> lasting = finder.finish();

  bool has_parameters = false;
  std::multimap<std::int64_t, int> gradients;
  for (std::size_t i = 0; i < end; ++i) {
    auto* block = std::get_if<Allocate>(&log.events[i]);
    if (block == nullptr) continue;
    if (const auto label = log.labels.find(block->block); label != log.labels.end()) {
      block->role = label->second.role;
      block->module = label->second.module;
    }
    has_parameters = has_parameters || block->role == Role::parameter;
    if (i >= begin && block->role == Role::gradient) gradients.emplace(block->bytes, block->module);
  }
  if (!has_parameters) find_parameters(lasting, std::move(gradients));
}

}  // namespace steptime
