// The command line. Exit status: 0 for an answer, 1 where the user's script failed, 2 for bad arguments or
// files, 3 for a failed check.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "estimator/run/script_runner.h"
#include "steptime/report.h"
#include "tools/cli/command.h"
#include "tracer/format/overloaded.h"

namespace steptime {
namespace {

constexpr int script_failed = 1;
constexpr int bad_input = 2;
constexpr int check_failed = 3;

void add_option(CLI::App& parser, const Option& option) {
  const std::string& names = option.names;
  const std::string& help = option.help;
  CLI::Option* added = std::visit(
      Overloaded{
          [&](bool* flag) { return parser.add_flag(names, *flag, help); },
          [&](std::vector<std::string>* list) {
            return parser.add_option(names, *list, help)->allow_extra_args(!names.starts_with('-'));
          },
          [&](const Option::OnFlag& call) { return parser.add_flag_callback(names, call, help); },
          [&](const Option::OnValue& call) { return parser.add_option_function<std::string>(names, call, help); },
          [&](auto* value) { return parser.add_option(names, *value, help); },
      },
      option.target);
  added->required(option.required);
  if (option.shows_default) added->capture_default_str();
  if (option.joins_repeats) added->join(',');
  if (!option.group.empty()) added->group(option.group);
}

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
  const std::array commands{estimate_command(),  trace_command(), measure_command(), compare_command(),
                            calibrate_command(), learn_command(), plan_command(),    diff_command(),
                            explain_command(),   gpus_command()};
  Command* chosen = nullptr;
  bool runs_scripts = false;
  for (const auto& command : commands) {
    const Syntax syntax = command->syntax();
    CLI::App& parser = *app.add_subcommand(syntax.name, syntax.summary);
    for (const Option& option : syntax.options) add_option(parser, option);
    if (syntax.script_arguments != nullptr) {
      *syntax.script_arguments = script_arguments;
      parser.footer(
          "A script can also be -m MODULE, a notebook, a shell script or a launcher such as torchrun. Arguments after "
          "-- go to it.");
    }
    parser.preparse_callback([&, self = command.get(), runs = syntax.script_arguments != nullptr](std::size_t) {
      chosen = self;
      runs_scripts = runs;
    });
  }

  try {
    std::ranges::reverse(words);
    app.parse(words);
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ExtrasError& error) {
    throw InputError(std::string(error.what()) +
                     (runs_scripts ? ". A script's own arguments go after --" : "; see steptime --help"));
  } catch (const CLI::ParseError& error) {
    throw InputError(std::string(error.what()) + "; see steptime --help");
  }
  if (chosen == nullptr) {
    std::cerr << app.help();
    return bad_input;
  }
  if (!runs_scripts && !script_arguments.empty())
    throw InputError("this command runs no script, and so takes no arguments after --");
  chosen->run();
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
