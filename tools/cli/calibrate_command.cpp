#include <fmt/format.h>

#include "estimator/measure/calibration.h"
#include "tools/cli/device_options.h"
#include "tools/cli/output.h"

namespace steptime {
namespace {

constexpr Seconds usual_on_gpu{280};  // long enough for its clock to settle under each load
constexpr Seconds usual_on_cpu{15};

class Calibrate final : public Command {
 public:
  explicit Calibrate(CLI::App& app)
      : Command(app, "calibrate", "Find what this machine's GPU achieves, and write a device file for --gpu") {
    cli.add_option("--device", device_, "cuda (the default) or cpu");
    cli.add_option("-o,--output", output_, "The device file; - for standard output")->required();
    cli.add_option("--seconds", seconds_, "About how long to take (default: five minutes on a GPU, 15 on the CPU)");
  }

  void run() override {
    const DeviceKind kind = device_kind_named(device_);
    if (!(seconds_ >= 0 && seconds_ <= 3600)) throw InputError("--seconds takes a number from 0 to 3600");
    check_outputs({output_}, {});
    const Seconds usual = kind == DeviceKind::cuda ? usual_on_gpu : usual_on_cpu;
    Machine machine({});
    const Calibrated result = calibrate(machine, kind, seconds_ > 0 ? Seconds{seconds_} : usual, /*cross_check=*/true);
    emit(output_, result.device.file_text,
         fmt::format("{}\nUse it with --gpu {}\n", result.summary, printable(output_)));
  }

 private:
  std::string device_ = "cuda";
  std::string output_;
  double seconds_ = 0;
};

}  // namespace

std::unique_ptr<Command> calibrate_command(CLI::App& app) { return std::make_unique<Calibrate>(app); }

}  // namespace steptime
