#include <fmt/format.h>

#include "estimator/compare/comparison.h"
#include "tools/cli/device_options.h"
#include "tools/cli/output.h"
#include "tools/cli/script_options.h"

namespace steptime {
namespace {

class Measure final : public Command {
 public:
  explicit Measure(CLI::App& app) : Command(app, "measure", "Run a script for real, and time its step") {
    cli.add_option("script", path_, "A Python script, hf:NAME_OR_CONFIG, timm:NAME or torchvision:NAME")->required();
    add_device_option(cli, device_);
    add_steps_option(cli, options_);
    add_json_option(cli, json_);
    add_profile_option(cli, options_);
    add_samples_option(cli, samples_);
    script_options_.add_to(*this);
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

std::unique_ptr<Command> measure_command(CLI::App& app) { return std::make_unique<Measure>(app); }

}  // namespace steptime
