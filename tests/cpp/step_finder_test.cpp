#include "steptime/step_finder.h"

#include <gtest/gtest.h>

#include <string_view>

namespace steptime {
namespace {

// A letter is an optimizer's step, and the digit after it is the work before it. Each has one event.
struct Played {
  explicit Played(std::string_view script, StepRule rule = StepRule::optimizer) {
    for (std::size_t i = 0; rule == StepRule::optimizer && i < script.size(); i += 2)
      finder.expect_optimizer(script[i]);
    for (std::size_t i = 0; i < script.size() && !finder.settled(); i += 2) {
      ++progress.events;
      ++progress.launches;
      progress.shapes += std::hash<std::string_view>{}(script.substr(i, 2));
      finder.add(rule, script[i], progress);
    }
  }

  [[nodiscard]] std::vector<std::size_t> edges() const {
    std::vector<std::size_t> events;
    for (const Progress& edge : finder.conclude().value_or(FoundSteps()).edges) events.push_back(edge.events);
    return events;
  }

  StepFinder finder;
  Progress progress;
};

std::string repeated(std::string_view text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += text;
  return all;
}

TEST(StepFinder, ChoosesSteps) {
  const struct {
    const char* name;
    std::string script;
    bool settles;
    std::vector<std::size_t> edges;
  } cases[] = {
      {"nothing", "", false, {}},
      {"one step", "a1", false, {1}},
      {"the first is warm-up", "a1a2", false, {1, 2}},
      {"three equal steps after warm-up", "a1a2a2a2a2a2", true, {3, 4}},
      {"a long warm-up", "a1a2a3a3a4a4a4a4", true, {6, 7}},
      {"a short last batch", "a1a2a2a3", false, {2, 3}},
      {"steps that differ", "a1a2a3a4", false, {1, 2, 3, 4}},
      {"for good", repeated("a1a2", 20), true, {9, 10, 11, 12, 13, 14, 15, 16, 17}},
      {"two optimizers are one step", repeated("a1b1", 9), true, {6, 8}},
      {"even at different rates", repeated("a1a1a1a1a1b1", 9), true, {18, 24}},
  };
  for (const auto& [name, script, settles, edges] : cases) {
    const Played run(script);
    EXPECT_EQ(run.finder.settled().has_value(), settles) << name;
    EXPECT_EQ(run.edges(), edges) << name;
  }
}

TEST(StepFinder, WeakBoundariesWaitForStrongerOnes) {
  EXPECT_FALSE(Played(repeated("a1", 23), StepRule::forward).finder.settled());
  EXPECT_EQ(Played(repeated("a1b2", 99), StepRule::forward).edges(), (std::vector<std::size_t>{22, 24}));
  EXPECT_EQ(Played("a1a1a1b1", StepRule::forward).edges(), (std::vector<std::size_t>{2, 3}));
}

TEST(StepFinder, AnOptimizerThatNeverStepsIsGivenUpOn) {
  StepFinder finder;
  finder.expect_optimizer('b');
  for (std::size_t step = 1; step <= 100; ++step)
    finder.add(StepRule::optimizer, 'a', {.events = step, .launches = step, .shapes = step});
  EXPECT_EQ(finder.settled().value_or(FoundSteps()).repeats, 79U);
}

}  // namespace
}  // namespace steptime
