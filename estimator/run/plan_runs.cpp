#include "estimator/run/plan_runs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iostream>
#include <list>

#include "estimator/run/input.h"
#include "estimator/run/trace_server.h"

namespace steptime {
namespace {

using Arguments = std::vector<std::string>;

// Runs the script once for each set of arguments, and again only where a GPU would make a difference.
class Runs {
 public:
  // `worlds` has one for each count of GPUs that will be asked for.
  Runs(Script script, std::map<int, World> worlds)
      : script_(std::move(script)), worlds_(std::move(worlds)), server_(script_) {}

  Traced trace(const Arguments& arguments, const GpuIdentity& gpu, int gpus) {
    if (gpus > 0 && script_.world != worlds_.at(gpus)) {
      script_.world = worlds_.at(gpus);
      runs_.clear();  // a plan finishes each count before the next
    }
    SignalRelay::throw_if_interrupted();
    Run& run = run_with(arguments);
    if (const auto known = run.errors.find(gpu.capability.major); known != run.errors.end())
      return {.error = known->second};
    if (!run.slow_error.empty()) return {.error = run.slow_error};
    const auto start = std::chrono::steady_clock::now();
    std::string error;
    try {
      return {.trace = &run.input.trace_for(gpu)};
    } catch (const ScriptFailed& failure) {
      error = failure.what();
      script_failed_ = true;
    } catch (const InputError& failure) {
      error = failure.what();
    }
    // A script may insist on a recent GPU, so each generation gets a try, unless trying takes long.
    const auto patience = std::min(Seconds{60}, Seconds{script_.timeout_seconds > 0 ? script_.timeout_seconds : 60});
    if (std::chrono::steady_clock::now() - start >= patience) run.slow_error = error;
    return {.error = run.errors[gpu.capability.major] = error};
  }

  void show_progress(std::size_t done, std::size_t total) {
    server_.set_progress(fmt::format("[{}/{}]", done + 1, total));
  }
  [[nodiscard]] bool script_failed() const { return script_failed_; }

 private:
  struct Run {
    Arguments arguments;
    Input input;
    std::map<int, std::string> errors;
    std::string slow_error;
  };

  // A search for the largest batch asks for the same ones on GPU after GPU.
  Run& run_with(const Arguments& arguments) {
    constexpr std::size_t most_kept = 16;
    if (const auto known = std::ranges::find(runs_, arguments, &Run::arguments); known != runs_.end()) {
      runs_.splice(runs_.begin(), runs_, known);
      return runs_.front();
    }
    Script script = script_;
    script.arguments.insert(script.arguments.end(), arguments.begin(), arguments.end());
    script.server = &server_;
    Input input(std::move(script));
    if (!input.can_be_priced()) throw InputError("the file holds no shapes; profile with record_shapes=True");
    if (runs_.size() == most_kept) runs_.pop_back();
    return runs_.emplace_front(arguments, std::move(input));
  }

  Script script_;
  std::map<int, World> worlds_;
  TraceServer server_;
  std::list<Run> runs_;  // the most recently used first
  bool script_failed_ = false;
};

}  // namespace

PlanRun run_plan(const PlanRequest& request, Script script, std::map<int, World> worlds) {
  Runs runs(std::move(script), std::move(worlds));
  PlanRun run;
  try {
    sweep(run.plan, request, std::bind_front(&Runs::trace, &runs), std::bind_front(&Runs::show_progress, &runs));
  } catch (const Interrupted&) {
    run.interruption = std::current_exception();
    run.plan.notes.emplace_back("The plan was interrupted, and holds only the combinations that were finished.");
  }
  rank(run.plan, request);
  run.script_failed = runs.script_failed();
  return run;
}

}  // namespace steptime
