// A subcommand. To add one: write a file with its class and a function that makes it, and list that here and in
// main.cpp.
#pragma once

#include <CLI/CLI.hpp>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace steptime {

// A check that the user asked for did not pass: exit status 3.
class CheckFailed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Its constructor adds its options to `cli`, and they point into this object.
class Command {
 public:
  Command(CLI::App& app, const char* name, const char* summary) : cli(*app.add_subcommand(name, summary)) {}
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  virtual ~Command() = default;

  // Throws InputError, ScriptFailed, CheckFailed or Interrupted.
  virtual void run() = 0;

  CLI::App& cli;
  std::vector<std::string>* script_arguments = nullptr;  // takes the words after --, where those are allowed
};

std::unique_ptr<Command> estimate_command(CLI::App& app);
std::unique_ptr<Command> trace_command(CLI::App& app);
std::unique_ptr<Command> measure_command(CLI::App& app);
std::unique_ptr<Command> compare_command(CLI::App& app);
std::unique_ptr<Command> calibrate_command(CLI::App& app);
std::unique_ptr<Command> learn_command(CLI::App& app);
std::unique_ptr<Command> plan_command(CLI::App& app);
std::unique_ptr<Command> diff_command(CLI::App& app);
std::unique_ptr<Command> explain_command(CLI::App& app);
std::unique_ptr<Command> gpus_command(CLI::App& app);

}  // namespace steptime
