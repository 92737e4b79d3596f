// The command line. Exit status: 0 for an answer, 1 where the user's script failed, 2 for bad arguments or
// files, 3 for a failed check.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "estimator/run/script_runner.h"
#include "steptime/report.h"
#include "tools/cli/command.h"

namespace steptime {
namespace {

constexpr int script_failed = 1;
constexpr int bad_input = 2;
constexpr int check_failed = 3;

// Takes `-m NAME` for an input.
void read_module_name(std::vector<std::string>& words) {
  const auto dashes = std::ranges::find(words, "--");
  if (const auto option = std::ranges::find(words.begin(), dashes, "-m"); dashes - option > 1) {
    option[1].insert(0, module_prefix);
    words.erase(option);
  }
}

int run(std::vector<std::string> words) {
  read_module_name(words);
  std::vector<std::string> script_arguments;
  if (const auto dashes = std::ranges::find(words, "--"); dashes != words.end()) {
    script_arguments.assign(dashes + 1, words.end());
    words.erase(dashes, words.end());
  }

  CLI::App app("How long a PyTorch training step takes on a GPU, and whether it fits, without the GPU.", "steptime");
  app.set_version_flag("--version", "steptime " STEPTIME_VERSION);
  app.require_subcommand(0, 1);
  // In the order of the help.
  const std::array commands{estimate_command(app),  trace_command(app), measure_command(app), compare_command(app),
                            calibrate_command(app), learn_command(app), plan_command(app),    diff_command(app),
                            explain_command(app),   gpus_command(app)};
  const auto chosen = [&]() -> Command* {
    const auto found = std::ranges::find_if(commands, [](const auto& command) { return command->cli.parsed(); });
    return found != commands.end() ? found->get() : nullptr;
  };
  try {
    std::ranges::reverse(words);
    app.parse(words);
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ExtrasError& error) {
    const bool runs_scripts = chosen() != nullptr && chosen()->script_arguments != nullptr;
    throw InputError(std::string(error.what()) +
                     (runs_scripts ? ". A script's own arguments go after --" : "; see steptime --help"));
  } catch (const CLI::ParseError& error) {
    throw InputError(std::string(error.what()) + "; see steptime --help");
  }
  Command* const command = chosen();
  if (command == nullptr) {
    std::cerr << app.help();
    return bad_input;
  }
  if (command->script_arguments != nullptr) {
    *command->script_arguments = std::move(script_arguments);
  } else if (!script_arguments.empty()) {
    throw InputError("this command runs no script, and so takes no arguments after --");
  }
  command->run();
  return 0;
}

int report_failure(const std::exception& error, int status) {
  std::cerr << "steptime: " << printable(error.what()) << '\n';
  return status;
}

}  // namespace
}  // namespace steptime

int main(int argc, char** argv) {
  try {
    return steptime::run({argv + 1, argv + argc});
  } catch (const steptime::ScriptFailed& error) {
    return steptime::report_failure(error, steptime::script_failed);
  } catch (const steptime::CheckFailed& error) {
    return steptime::report_failure(error, steptime::check_failed);
  } catch (const steptime::Interrupted& error) {
    return steptime::report_failure(error, 128 + error.signal());
  } catch (const std::bad_alloc&) {
    return steptime::report_failure(std::runtime_error("this machine ran out of memory"), steptime::bad_input);
  } catch (const std::exception& error) {
    return steptime::report_failure(error, steptime::bad_input);
  }
}
