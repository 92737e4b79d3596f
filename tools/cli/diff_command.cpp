#include "estimator/compare/diff.h"
#include "tools/cli/output.h"

namespace steptime {
namespace {

class DiffCommand final : public Command {
 public:
  Syntax syntax() override {
    Syntax syntax{"diff", "Say what changed between two reports, and fail past a limit"};
    syntax.require({"before", &before_, "A report or a plan, from --json"});
    syntax.require({"after", &after_, "Another"});
    add_limit(syntax, "--max-slowdown", limits_.slowdown,
              "Exit with status 3 if a step's time grows by more, such as 5%");
    add_limit(syntax, "--max-memory-growth", limits_.memory_growth, "Likewise for its peak allocated memory");
    syntax.add(json_option(json_));
    return syntax;
  }

  void run() override {
    check_outputs({json_}, {before_, after_});
    const Diff diff = diff_reports(before_, after_, limits_);
    emit(json_, diff.json, diff.text);
    if (!diff.failures.empty()) throw CheckFailed(diff.failures[0]);
  }

 private:
  static void add_limit(Syntax& syntax, const std::string& name, std::optional<double>& limit,
                        const std::string& help) {
    const Option::OnValue set = [&limit, name](const std::string& text) { limit = parse_percentage(text, name); };
    syntax.add({name, set, help});
  }

  std::string before_;
  std::string after_;
  std::string json_;
  DiffLimits limits_;
};

}  // namespace

std::unique_ptr<Command> diff_command() { return std::make_unique<DiffCommand>(); }

}  // namespace steptime
