#include <fmt/format.h>

#include "estimator/measure/machine.h"
#include "estimator/report/text_layout.h"
#include "steptime/report.h"
#include "tools/cli/output.h"
#include "tools/cli/script_options.h"

namespace steptime {
namespace {

class SaveTrace final : public Command {
 public:
  explicit SaveTrace(CLI::App& app)
      : Command(app, "trace", "Save a script's trace, to estimate it later without torch") {
    cli.add_option("script", path_, "A Python script, hf:NAME_OR_CONFIG, timm:NAME or torchvision:NAME")->required();
    cli.add_option("--gpu", gpu_, "The GPU that the script sees");
    cli.add_option("--device", device_, "cpu: run the script on the CPU, and record the CPU's own operators");
    cli.add_option("-o,--output", output_, "The trace file; - for standard output")->required();
    script_options_.add_to(*this);
    script_options_.add_tracing_to(cli);
  }

  void run() override {
    check_outputs({output_}, {path_}, gpu_);
    const bool on_cpu = device_kind_named(device_) == DeviceKind::cpu;
    if (on_cpu != gpu_.empty()) throw InputError("give either --gpu, as in --gpu h100, or --device cpu");
    if (!on_cpu && find_devices(gpu_).size() > 1)
      throw InputError("a trace is made for one GPU; 'steptime estimate' then prices it for any");
    Input input(script_options_.script_at(path_));
    if (!input.is_script()) throw InputError(fmt::format("{} is not a Python script", path_));
    const Trace trace = on_cpu ? trace_on_cpu(input.script(), Machine({}).setup(DeviceKind::cpu).hardware)
                               : input.trace_for(find_devices(gpu_)[0].identity);
    std::string text = printable(fmt::format("Traced {} for {} to {}", trace.source, trace.gpu.id, output_)) + '\n';
    for (const Assumption& assumption : trace.assumptions) {
      if (assumption.warning) text += bullet_text(assumption.message);
    }
    emit(output_, trace_to_json(trace), text);
  }

 private:
  std::string path_;
  std::string gpu_;
  std::string device_ = "cuda";
  std::string output_;
  ScriptOptions script_options_;
};

}  // namespace

std::unique_ptr<Command> trace_command(CLI::App& app) { return std::make_unique<SaveTrace>(app); }

}  // namespace steptime
