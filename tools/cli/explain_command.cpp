#include "estimator/report/explanation.h"
#include "tools/cli/output.h"
#include "tools/cli/script_options.h"

namespace steptime {
namespace {

class Explain final : public Command {
 public:
  explicit Explain(CLI::App& app)
      : Command(app, "explain", "Show the terms behind the calibrated cost of each operator") {
    cli.add_option("input", path_, "As for estimate")->required();
    cli.add_option("--gpu", gpu_, "A GPU's name or device file");
    cli.add_option("--top", top_, "How many operators to print")->capture_default_str();
    add_json_option(cli, json_);
    script_options_.add_to(*this);
    script_options_.add_tracing_to(cli);
    script_options_.add_links_to(cli);
  }

  void run() override {
    if (top_ < 0) throw InputError("--top cannot be negative");
    check_outputs({json_}, script_options_.inputs_with({path_}), gpu_);
    Input input(script_options_.script_at(path_));
    const std::vector<Device> devices = input.devices(gpu_);
    if (devices.size() > 1) throw InputError("explain takes one GPU");
    Device device = devices.at(0);
    device.cluster = script_options_.cluster();
    const auto [json, text] = explain(input.trace_for(device.identity), device, static_cast<std::size_t>(top_));
    emit(json_, json, text);
  }

 private:
  std::string path_;
  std::string gpu_;
  std::string json_;
  int top_ = 12;
  ScriptOptions script_options_;
};

}  // namespace

std::unique_ptr<Command> explain_command(CLI::App& app) { return std::make_unique<Explain>(app); }

}  // namespace steptime
