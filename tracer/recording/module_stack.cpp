#include "tracer/recording/module_stack.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "tracer/recording/run_log.h"

namespace steptime {
namespace {

int entry_for(std::uint64_t node, const std::map<std::uint64_t, int>& from_node, int otherwise) {
  const auto after = from_node.upper_bound(node);
  return after == from_node.begin() ? otherwise : std::prev(after)->second;
}

std::int64_t elements_of_input(const TopLevelCall& call) {
  const std::vector<std::int64_t>& shape = call.input.shape;
  return shape.empty() ? 0 : std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

}  // namespace

int ModuleStack::add(std::string name) {
  names.push_back(std::move(name));
  return static_cast<int>(names.size()) - 1;
}

int ModuleStack::child(const std::string& name) {
  return index_in(names, empty() ? name : names[running_.back()] + '.' + name);
}

void ModuleStack::enter(int module, std::uint64_t next_node) {
  running_.push_back(module);
  module_from_node_.insert_or_assign(module_from_node_.end(), next_node, module);
}

void ModuleStack::leave(std::uint64_t next_node) {
  if (!empty()) running_.pop_back();
  module_from_node_.insert_or_assign(module_from_node_.end(), next_node, empty() ? 0 : running_.back());
}

void ModuleStack::set_site(std::uint64_t first_node, std::uint64_t next_node, int site) {
  site_from_node_[first_node] = site;
  site_from_node_[next_node] = Launch::no_site;
}

int ModuleStack::module_of(const CallContext& context) {
  if (!empty()) return running_.back();  // in backward too: a checkpoint is being recomputed
  if (!context.in_backward) return 0;
  // Gradient accumulation has no place in the forward pass, and stays with the node before it.
  if (context.autograd_node) backward_module_ = entry_for(*context.autograd_node, module_from_node_, 0);
  return backward_module_;
}

int ModuleStack::site_of(const CallContext& context) const {
  if (!context.autograd_node || !empty()) return Launch::no_site;
  return entry_for(*context.autograd_node, site_from_node_, Launch::no_site);
}

void ModuleStack::forget_calls() {
  calls.clear();
  module_from_node_.clear();
  site_from_node_.clear();
}

std::span<const TopLevelCall> ModuleStack::calls_between(std::size_t begin, std::size_t end) const {
  const auto from = [&](std::size_t position) {
    return std::ranges::lower_bound(calls, position, {}, [](const TopLevelCall& call) { return call.progress.events; });
  };
  return {from(begin), from(end)};
}

std::string ModuleStack::largest_input(std::size_t begin, std::size_t end) const {
  const std::span<const TopLevelCall> between = calls_between(begin, end);
  if (between.empty()) return "";
  return fmt::format("{}", fmt::join(std::ranges::max(between, {}, elements_of_input).input.shape, " x "));
}

}  // namespace steptime
