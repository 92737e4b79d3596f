#include <fmt/format.h>

#include <algorithm>
#include <list>

#include "estimator/measure/learning.h"
#include "estimator/process/child_process.h"
#include "estimator/process/scratch.h"
#include "steptime/report.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"

namespace steptime {
namespace {

namespace fs = std::filesystem;

// Python's zipfile does it, since zlib alone does not read archives.
fs::path unpack(const fs::path& archive, const Scratch& scratch) {
  const fs::path folder = scratch.path() / archive.filename();
  const ChildEnd end = run_child({.module = "_real.unpack", .arguments = {archive, folder}});
  if (end.status != 0 || end.signal != 0) throw InputError(fmt::format("cannot unpack {}", archive.string()));
  return folder;
}

class Learn final : public Command {
 public:
  explicit Learn(CLI::App& app)
      : Command(app, "learn", "Correct a GPU's estimates by timings and steps that were measured on it") {
    cli.add_option("inputs", paths_,
                   "Files from compare's --benchmarks and --save-trace, or folders or zip archives of them")
        ->required();
    cli.add_option("--gpu", gpu_, "The GPU's name, or its file from calibrate (default: the one that they name)");
    cli.add_option("-o,--output", output_, "The device file; - for standard output")->required();
  }

  void run() override {
    std::vector<fs::path> files;
    std::list<Scratch> unpacked;
    for (fs::path path : paths_) {
      if (path.extension() == ".zip") path = unpack(path, unpacked.emplace_back());
      if (!fs::is_directory(path)) files.emplace_back(path);
      for (const auto& entry : fs::is_directory(path) ? fs::directory_iterator(path) : fs::directory_iterator()) {
        if (entry.path().extension() == ".json" || entry.path().extension() == ".jsonl") files.push_back(entry.path());
      }
    }
    std::ranges::sort(files);
    check_outputs({output_}, paths_, gpu_);
    check_outputs({output_}, {files.begin(), files.end()});
    const Calibrated result = learn(files, gpu_.empty() ? std::nullopt : std::optional(find_device(gpu_)));
    emit(output_, result.device.file_text,
         fmt::format("{}\nUse it with --gpu {}\n", result.summary, printable(output_)));
  }

 private:
  std::vector<std::string> paths_;
  std::string gpu_;
  std::string output_;
};

}  // namespace

std::unique_ptr<Command> learn_command(CLI::App& app) { return std::make_unique<Learn>(app); }

}  // namespace steptime
