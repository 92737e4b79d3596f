#include "estimator/measure/worker.h"

#include <fmt/format.h>

#include "estimator/measure/progress_bar.h"
#include "steptime/error.h"

namespace steptime {

// The worker says "ready", and then gives one timing a line. It says "restart" where it must not go on, as after a
// fault that ruins the CUDA context, and a new one then starts at the next operator.
void time_operators(const MachineOptions& options, const Setup& setup, const WorkerJob& job) {
  if (job.operators.empty()) return;
  const Scratch scratch;
  // A trace carries the list; its one launch is only there to make it valid.
  save_trace({.gpu = setup.hardware,
              .operators = {job.operators.begin(), job.operators.end()},
              .modules = {""},
              .steps = {{.events = {Launch{}}}}},
             scratch.path() / "operators.json");
  ProgressBar progress(job.doing, job.operators.size());
  std::size_t done = 0;
  const auto accept = [&](const Timing& timing) {
    job.on_timing(job.operators[done++], timing);
    progress.show(done);
  };
  while (done < job.operators.size()) {
    bool ready = false;
    bool left_on_purpose = false;
    const auto on_line = [&](const std::string& line) {
      if (line == "ready") {
        ready = true;
        progress.show(done);
      } else if (line == "restart") {
        left_on_purpose = true;
      } else if (done < job.operators.size()) {
        accept(timing_from_json(line));
      }
    };
    const ChildEnd end =
        run_child({.python = options.python,
                   .module = "_real.worker",
                   .arguments = {scratch.path(), std::to_string(done), fmt::format("{}", job.sustain.count())},
                   .on_line = on_line,
                   .most_silence_seconds = options.timeout_seconds});
    scratch.rethrow_input_error();
    if (!ready) throw InputError(fmt::format("the process that times operators {} as it started", end.text()));
    if (done < job.operators.size() && !left_on_purpose) accept({.failure = "its process " + end.text()});
  }
}

}  // namespace steptime
