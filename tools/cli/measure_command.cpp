#include <fmt/format.h>

#include "estimator/compare/comparison.h"
#include "tools/cli/device_options.h"
#include "tools/cli/output.h"
#include "tools/cli/script_options.h"

namespace steptime {
namespace {

class Measure final : public Command {
 public:
  Syntax syntax() override {
    Syntax syntax{"measure", "Run a script for real, and time its step"};
    syntax.require({"script", &path_, "A Python script, hf:NAME_OR_CONFIG, timm:NAME or torchvision:NAME"});
    syntax.add(device_option(device_));
    syntax.add(steps_option(options_));
    syntax.add(json_option(json_));
    syntax.add(profile_option(options_));
    syntax.add(samples_option(samples_));
    script_options_.add_to(syntax);
    return syntax;
  }

  void run() override {
    const DeviceKind kind = device_kind_named(device_);
    check_measuring(options_, samples_);
    check_outputs({json_, options_.profile}, {path_});
    const Input input(script_options_.script_at(path_));
    if (!input.is_script())
      throw InputError(fmt::format("{} is not a Python script; 'steptime compare' takes such a file", path_));
    if (!input.script().assumed.empty()) throw InputError("--assume is for the virtual GPU; here the values are real");
    const Launcher place = launcher();
    if (const int asked = input.script().world.value_or(World{.gpus = place.processes}).gpus;
        asked != place.processes) {
      throw InputError(fmt::format(
          "to measure on {0} GPUs, start it with: torchrun --nproc-per-node {0} -m steptime measure ...", asked));
    }
    Machine machine({});
    if (place.rank > 0) return follow_script(input.script(), machine.setup(kind).hardware);
    Comparison outcome{.measured = measure_script(input.script(), machine.setup(kind).hardware, options_)};
    if (samples_ > 0) outcome.measured.samples = static_cast<double>(samples_);
    emit(json_, comparison_to_json(outcome), comparison_to_text(outcome));
  }

 private:
  std::string path_;
  std::string device_ = "cuda";
  std::string json_;
  std::int64_t samples_ = 0;
  MeasureOptions options_;
  ScriptOptions script_options_;
};

}  // namespace

std::unique_ptr<Command> measure_command() { return std::make_unique<Measure>(); }

}  // namespace steptime
