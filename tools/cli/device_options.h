// The options of the commands that can use a real device.
#pragma once

#include "estimator/run/estimators.h"
#include "estimator/run/script_runner.h"
#include "tools/cli/command.h"

namespace steptime {

inline void add_device_option(CLI::App& cli, std::string& kind) {
  cli.add_option("--device", kind, "The real device: cuda, or cpu, on which the script's CUDA tensors then live");
}

inline void add_samples_option(CLI::App& cli, std::int64_t& samples) {
  cli.add_option("--samples-per-step", samples, "The batch size behind samples/s, where the guess is wrong");
}

inline void add_benchmark_options(CLI::App& cli, DeviceChoice& choice) {
  cli.add_option("--benchmarks", choice.benchmarks, "Keep the operators' timings in this file, or take them from it");
  cli.add_flag("--fresh", choice.machine.fresh, "Time again what is cached");
}

// A file of benchmarks may be read, written or both, and must not be an output as well.
inline void check_apart(const std::vector<std::string>& outputs, const DeviceChoice& choice) {
  const auto place = [](const std::string& path) {
    return std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  };
  for (const std::string& output : outputs) {
    if (!output.empty() && !choice.benchmarks.empty() && place(output) == place(choice.benchmarks))
      throw InputError(output + " holds the benchmarks, and would be overwritten");
  }
}

inline void add_steps_option(CLI::App& cli, MeasureOptions& options) {
  cli.add_option("--steps", options.steps, "How many steps to time (default: 20, or fewer where they are slow)");
}

inline void add_profile_option(CLI::App& cli, MeasureOptions& options) {
  cli.add_option("--profile", options.profile, "Also save a PyTorch profiler file of one step, with its shapes");
}

inline void check_measuring(const MeasureOptions& options, std::int64_t samples) {
  if (options.profile == "-") throw InputError("--profile takes the name of a file");
  if (options.steps < 0) throw InputError("the number of steps cannot be negative");
  if (samples < 0) throw InputError("the samples in a step cannot be negative");
}

}  // namespace steptime
