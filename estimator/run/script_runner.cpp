#include "estimator/run/script_runner.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "estimator/measure/machine.h"
#include "steptime/error.h"
#include "steptime/files.h"
#include "tracer/format/json_writer.h"
#include "tracer/format/ranks.h"
#include "tracer/format/text.h"
#include "tracer/recording/rank_mail.h"

namespace steptime {
namespace fs = std::filesystem;
namespace {

constexpr int usual_steps = 20;
constexpr double usual_seconds = 20;

std::string settings_json(const Script& script) {
  auto overrides = Json::object();
  for (const std::string& entry : script.assumed) {
    const std::size_t equals = entry.rfind('=');
    auto value = Json::parse(entry.substr(equals + 1), nullptr, /*allow_exceptions=*/false);
    if (value.is_boolean()) value = value.get<bool>() ? 1 : 0;
    if (equals == std::string::npos || entry.rfind(':', equals) == std::string::npos || !value.is_number()) {
      throw InputError(fmt::format("--assume takes FILE:LINE=NUMBER, as in train.py:42=0.15, not '{}'", entry));
    }
    overrides[entry.substr(0, equals)] = value;
  }
  const World world = script.world.value_or(World());
  const Json settings{{"assumed", overrides},
                      {"gpus", world.gpus},
                      {"gpus_per_node", world.gpus_per_node},
                      {"compile", script.compile},
                      {"further", script.watches_further},
                      {"watch", script.least_steps},
                      {"look_ahead", or_null(script.look_ahead_seconds)}};
  return json_line(settings);
}

std::vector<std::string> with_script(std::vector<std::string> words, const Script& script) {
  if (!names_no_file(script.path))
    std::ignore = read_text(script.path);  // names a missing or unreadable script before torch is imported
  words.push_back(script.path);
  words.insert(words.end(), script.arguments.begin(), script.arguments.end());
  return words;
}

fs::path trace_left_in(const Scratch& scratch, const Script& script, const ChildEnd& end) {
  if (fs::path trace = scratch.path() / "trace.json"; fs::exists(trace)) return trace;
  scratch.rethrow_input_error();
  if (end.out_of_memory) throw InputError(fmt::format("{} {}; the GPU is not the cause", script.path, end.text()));
  if (const fs::path message = scratch.path() / "script-error"; fs::exists(message))
    throw ScriptFailed(read_text(message));
  throw ScriptFailed(
      fmt::format("{} {}{}", script.path, end.text(), end.signal == 0 ? " before its step was traced" : ""));
}

std::string last_lines(const std::string& text) {
  constexpr int lines_shown = 40;
  std::size_t start = text.size();
  for (int line = 0; line <= lines_shown && start != std::string::npos && start > 0; ++line)
    start = text.rfind('\n', start - 1);
  return start == std::string::npos ? text : text.substr(start);
}

// Rank 0 ends with no word of its own where it waits for a rank that fails.
void rethrow_failure_of_ranks(const fs::path& ranks) {
  for (const int rank : ranks_in(ranks)) {
    const fs::path own = ranks / std::to_string(rank);
    const auto told = [&](const char* file) { return fmt::format("on rank {}: {}", rank, read_text(own / file)); };
    if (fs::exists(own / "input-error")) throw InputError(told("input-error"));
    for (const char* file : {"script-error", "compile-error", "failed"}) {
      if (!fs::exists(own / file) || fs::file_size(own / file) == 0) continue;
      if (fs::exists(own / "output") && fs::file_size(own / "output") > 0)
        std::cerr << last_lines(read_text(own / "output"));
      throw ScriptFailed(told(file));
    }
  }
  if (fs::exists(ranks / "deadlock")) throw ScriptFailed(read_text(ranks / "deadlock"));
}

Trace trace_of_all_ranks(const Scratch& scratch, const Script& script, const ChildEnd& end) {
  const fs::path ranks = scratch.path() / "ranks";
  if (!fs::exists(scratch.path() / "script-error") && !fs::exists(scratch.path() / "input-error"))
    rethrow_failure_of_ranks(ranks);
  Trace trace = load_trace(trace_left_in(scratch, script, end));
  for (const int rank : ranks_in(ranks)) {
    if (rank == 0) continue;
    if (const fs::path file = ranks / std::to_string(rank) / "trace.json"; fs::exists(file)) {
      add_rank(trace, rank, load_trace(file));
      continue;
    }
    trace.assumptions.push_back(
        {.kind = "distributed",
         .message =
             fmt::format("No step was found on rank {}, so its memory and any wait for it are not counted.", rank),
         .warning = true});
  }
  return trace;
}

// python/steptime/_real/session.py says what these mean.
struct RealJob {
  int steps = 0;
  double seconds = 0;
  bool profile = false;
  bool replay = false;
  bool follows = false;
};

fs::path run_for_real(const Scratch& scratch, const Script& script, const GpuIdentity& hardware, const RealJob& job) {
  const std::string json = fmt::format(
      R"({{"gpu": {}, "steps": {}, "seconds": {}, "profile": {}, "replay": {}, "follows": {}, "watch": {}}})",
      gpu_to_json(hardware), job.steps, job.seconds, job.profile, job.replay, job.follows, script.least_steps);
  const auto arguments = with_script({scratch.path(), json, fmt::format("{}", script.timeout_seconds)}, script);
  const ChildEnd end = run_child({.module = "_real.runner", .arguments = arguments});
  // The steps are timed before the profiler starts, which many containers do not allow.
  const fs::path trace = scratch.path() / "trace.json";
  if (const fs::path earlier = scratch.path() / "unprofiled.json"; !fs::exists(trace) && fs::exists(earlier))
    fs::copy_file(earlier, trace);
  return trace_left_in(scratch, script, end);
}

Measurement measure(const Scratch& scratch, const Script& script, const GpuIdentity& hardware,
                    const MeasureOptions& options, bool replay) {
  const RealJob job{.steps = options.steps > 0 ? options.steps : usual_steps,
                    .seconds = options.steps > 0 ? 0 : usual_seconds,
                    .profile = !options.profile.empty() || kind_of(hardware) == DeviceKind::cuda,
                    .replay = replay};
  const Descriptor turn = take_turn(hardware);
  run_for_real(scratch, script, hardware, job);
  Measurement measured = measurement_in(scratch.path(), job.steps);
  if (options.profile.empty()) return measured;
  if (const fs::path profile = scratch.path() / "profile.json"; fs::exists(profile)) {
    write_atomically(options.profile, read_text(profile));
  } else {
    measured.note(
        fmt::format("{} was not written: the script ended too soon, or runs a profiler of its own.", options.profile),
        true);
  }
  return measured;
}

}  // namespace

bool is_model_name(std::string_view input) {
  return input.starts_with("hf:") || input.starts_with("timm:") || input.starts_with("torchvision:");
}

bool names_no_file(std::string_view input) { return is_model_name(input) || input.starts_with(module_prefix); }

std::string located(const std::string& input) {
  std::error_code ignored;
  const bool is_a_file = fs::exists(input, ignored) && !fs::is_directory(input, ignored);  // a checkout has its package
  if (is_a_file || input.find_first_of("/:") != std::string::npos) return input;
  const char* path = std::getenv("PATH");
  const std::string folders = fs::path(default_python()).parent_path().string() + ':' + (path != nullptr ? path : "");
  for (const std::string_view folder : split(folders, ':')) {
    const fs::path file = fs::path(folder) / input;
    if (fs::is_regular_file(file, ignored) && ::access(file.c_str(), X_OK) == 0) return file;
  }
  return input;
}

Trace trace_script(const Script& script, const GpuIdentity& gpu) {  // NOLINT(misc-no-recursion): twice at most
  const Scratch scratch;
  const auto arguments = with_script(
      {scratch.path(), gpu_to_json(gpu), fmt::format("{}", script.timeout_seconds), settings_json(script)}, script);
  const ChildEnd end =
      script.runner ? script.runner(arguments) : run_child({.module = "_runner", .arguments = arguments});
  const bool is_alone = ranks_in(scratch.path() / "ranks").size() < 2;
  if (!fs::exists(scratch.path() / "trace.json") && fs::exists(scratch.path() / "answered") && script.watches_further &&
      is_alone) {
    Script briefly = script;
    briefly.watches_further = false;
    briefly.least_steps = 0;
    briefly.look_ahead_seconds = 0;
    Trace trace = trace_script(briefly, gpu);
    trace.assumptions.push_back(
        {.kind = "script",
         .message = fmt::format("Once its step was steady, the script {}. Only its first steps count.", end.text()),
         .warning = true});
    return trace;
  }
  const fs::path failure = scratch.path() / "compile-error";
  const bool failed = fs::exists(failure) && script.compile != "off";
  Script eager = script;
  eager.compile = "off";
  Trace trace = failed ? trace_script(eager, gpu) : trace_of_all_ranks(scratch, script, end);
  const bool in_vain = !script.compile.empty() && script.compile != "off" && !trace.compiled &&
                       std::ranges::count(trace.assumptions, "compile", &Assumption::kind) == 0;
  if (failed || in_vain) {
    const std::string reason = failed ? read_text(failure) : "torch.compile found nothing in the step to compile";
    trace.assumptions.push_back(
        {.kind = "compile", .message = reason + ". The figures are for eager execution.", .warning = true});
  }
  return trace;
}

Trace trace_on_cpu(const Script& script, const GpuIdentity& cpu) {
  if (!script.assumed.empty()) throw InputError("--assume is for the virtual GPU; on the CPU the values are real");
  if (!script.compile.empty() || script.world.value_or(World()).gpus > 1)
    throw InputError("--compile and --gpus are for the virtual GPU; the CPU is traced eagerly, in one process");
  const Scratch scratch;
  return load_trace(run_for_real(scratch, script, cpu, {}));
}

Measurement measure_script(const Script& script, const GpuIdentity& hardware, const MeasureOptions& options) {
  return measure(Scratch(), script, hardware, options, /*replay=*/false);
}

Launcher launcher() {
  const auto number = [](const char* name, int fallback) {
    const char* const value = std::getenv(name);
    return number_in<int>(value != nullptr ? value : "").value_or(fallback);
  };
  const Launcher found{.rank = number("RANK", 0), .processes = number("WORLD_SIZE", 1)};
  // A cluster's job may set the other two for a shell, in which no torchrun has run.
  return found.processes > 1 && std::getenv("LOCAL_RANK") != nullptr ? found : Launcher();
}

void follow_script(const Script& script, const GpuIdentity& hardware) {
  run_for_real(Scratch(), script, hardware, {.follows = true});
}

Measurement measure_replay(const Trace& trace, const GpuIdentity& hardware, double timeout_seconds,
                           const MeasureOptions& options) {
  const Scratch scratch;
  const Script script{.path = scratch.path() / "replayed.json", .timeout_seconds = timeout_seconds};
  save_trace(trace, script.path);
  return as_replay_of(trace, measure(scratch, script, hardware, options, /*replay=*/true));
}

}  // namespace steptime
