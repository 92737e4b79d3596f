// One step's host events, nested, with the GPU work that each operator launched.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "tracer/profile/profile.h"
#include "tracer/profile/schemas.h"
#include "tracer/profile/steps.h"

namespace steptime::profile {

constexpr int no_node = -1;

[[nodiscard]] inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

struct Node {
  HostEvent event;
  int parent = no_node;
  int after = 0;                 // its descendants are the nodes from the next one to just before this
  int owner = no_node;           // the operator that a trace would record for it: itself, an ancestor or none
  int outermost_aten = no_node;  // likewise, the call that the program made
  int innermost_operation = no_node;
  int module = no_node;
  Phase phase = Phase::forward;
  bool loads_data = false;
  bool wraps_itself = false;  // autocast and tensor subclasses call the operator again, with the real arguments
};

class CallTree {
 public:
  // Of the events that start in this time, and of `open`, which started earlier.
  CallTree(const EventLog& log, Interval time, const std::vector<HostEvent>& open);

  // By thread, then by start.
  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }
  [[nodiscard]] const Node& operator[](int node) const { return nodes_.at(node); }
  [[nodiscard]] int size() const { return static_cast<int>(nodes_.size()); }
  [[nodiscard]] const std::string& name(int node) const { return text(nodes_.at(node).event.name); }
  [[nodiscard]] const std::string& text(int id) const { return log_->texts[id]; }

  // Empty where none were recorded.
  [[nodiscard]] const std::vector<RecordedInput>& inputs(int node) const;
  [[nodiscard]] const TensorMeta* tensor(int node, std::size_t position) const;
  // Null where the node is not an operator with a kernel of its own, or lacks shapes.
  [[nodiscard]] const BoundCall* bound(int node) const;
  [[nodiscard]] int descendant_named(int node, std::string_view part) const;

  // The runtime call that launched it, or no_node.
  [[nodiscard]] int launcher(const Activity& activity) const;

 private:
  void nest();
  void inherit(int index);
  void adopt_stray_runtime_calls();

  const EventLog* log_;
  std::vector<Node> nodes_;
  std::vector<int> runtime_calls_;  // by correlation id, then by start
  mutable std::map<int, std::vector<RecordedInput>> inputs_;
  mutable std::map<std::pair<int, int>, std::optional<BoundCall>> bound_;
};

}  // namespace steptime::profile
