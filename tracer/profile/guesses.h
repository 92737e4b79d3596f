// Fills in what the profiler does not record of an operator, from the calls around it and its kernels' names.
#pragma once

#include <functional>
#include <set>
#include <span>

#include "tracer/profile/call_tree.h"

namespace steptime::profile {

enum class Guess : std::uint8_t { arguments, strides, list_dtypes, parameters, tf32 };

[[nodiscard]] std::string_view message_of(Guess guess);

struct Launched {
  int node = no_node;          // the operator, or no_node for work with none
  int runtime_call = no_node;  // the first
  std::vector<Activity> activities;

  [[nodiscard]] int caller() const { return node != no_node ? node : runtime_call; }
};

// What carries over from one slice of a step to the next.
struct Guessed {
  Flags flags;
  std::set<Guess> kinds;
};

class Guesser {
 public:
  Guesser(const CallTree& tree, std::span<const Launched> launches, Capability gpu, Guessed& so_far);

  // Nothing where too little is known.
  [[nodiscard]] std::optional<Operator> complete(const Launched& launch);

 private:
  void find_flags(std::span<const Launched> launches, Capability gpu);
  bool fill_parameter_lists(BoundCall& call, const Launched& launch);
  void type_lists(BoundCall& call, const Launched& launch);

  const CallTree* tree_;
  Flags& flags_;
  std::vector<TensorMeta> parameters_;
  std::set<Guess>& guesses_;
};

// In old_arguments.cpp: files from before torch 2.1 hold no integers, booleans or lists of them.
// Sets those that the work depends on, and says whether there were any. Throws InputError where it cannot.
bool guess_arguments(BoundCall& call, const CallTree& tree, int node);

// The first tensor that passes the test among the inputs of the next few calls on the node's thread.
[[nodiscard]] const TensorMeta* next_input(const CallTree& tree, int node,
                                           const std::function<bool(const TensorMeta&)>& test);

}  // namespace steptime::profile
