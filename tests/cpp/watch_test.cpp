#include "tracer/recording/watch.h"

#include <gtest/gtest.h>

#include <string_view>

namespace steptime {
namespace {

// A letter is an optimizer's step, and the digit after it is the work before it. Each has one event.
struct Played {
  explicit Played(std::string_view script, StepRule rule = StepRule::optimizer) {
    for (std::size_t i = 0; rule == StepRule::optimizer && i < script.size(); i += 2) watch.expect_optimizer(script[i]);
    for (std::size_t i = 0; i < script.size() && !settled(); i += 2) {
      ++progress.events;
      ++progress.launches;
      progress.shapes += std::hash<std::string_view>{}(script.substr(i, 2));
      watch.at_boundary(rule, script[i], progress);
    }
  }

  [[nodiscard]] bool settled() const { return watch.state() == WatchState::done; }

  [[nodiscard]] std::vector<std::size_t> edges() const {
    std::vector<std::size_t> events;
    for (const Progress& edge : watch.steps().value_or(FoundSteps()).edges) events.push_back(edge.events);
    return events;
  }

  Watch watch;
  Progress progress;
};

std::string repeated(std::string_view text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += text;
  return all;
}

TEST(Watch, ChoosesSteps) {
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
    EXPECT_EQ(run.settled(), settles) << name;
    EXPECT_EQ(run.edges(), edges) << name;
  }
}

TEST(Watch, WeakBoundariesWaitForStrongerOnes) {
  EXPECT_FALSE(Played(repeated("a1", 23), StepRule::forward).settled());
  EXPECT_EQ(Played(repeated("a1b2", 99), StepRule::forward).edges(), (std::vector<std::size_t>{22, 24}));
  EXPECT_EQ(Played("a1a1a1b1", StepRule::forward).edges(), (std::vector<std::size_t>{2, 3}));
}

TEST(Watch, AnOptimizerThatNeverStepsIsGivenUpOn) {
  Watch watch;
  watch.expect_optimizer('b');
  for (std::size_t step = 1; step <= 100; ++step)
    watch.at_boundary(StepRule::optimizer, 'a', {.events = step, .launches = step, .shapes = step});
  EXPECT_EQ(watch.steps().value_or(FoundSteps()).repeats, 79U);
}

// Trains on a loader's batches, with one launch for each step, and does as the watch says.
struct LoaderRun {
  LoaderRun(const std::vector<std::int64_t>& sizes, WatchOptions options) {
    options.follows_loaders = true;
    watch.configure(options);
    const int loader = watch.add_loader({.length = std::ssize(sizes), .has_exact_length = true});
    Progress progress;
    for (std::size_t next = 0;;) {
      const Directive directive = watch.before_batch(loader, true);
      if (directive == Directive::stop) return;
      if (directive != Directive::try_batch && next == sizes.size()) {
        watch.end_epoch(loader);
        continue;
      }
      const std::int64_t size = directive == Directive::try_batch ? watch.size_to_try(loader) : sizes[next++];
      if (directive == Directive::try_batch) {
        EXPECT_TRUE(watch.needs_batch(loader, size));
        tried.push_back(size);
      } else {
        watch.add_batch(loader, size, 1, static_cast<std::int64_t>(next));
      }
      if (directive == Directive::read_ahead) continue;
      progress = {.events = progress.events + 1, .launches = progress.launches + 1, .shapes = progress.shapes + size};
      if (watch.at_boundary(StepRule::optimizer, 1, progress) == Directive::stop) return;
    }
  }

  Watch watch;
  std::vector<std::int64_t> tried;
};

TEST(Watch, TriesTheLargestBatchOfALoader) {
  std::vector<std::int64_t> sizes(1000, 100);
  sizes[900] = 500;
  const LoaderRun run(sizes, {});
  EXPECT_EQ(run.tried, (std::vector<std::int64_t>{500, 500}));
  EXPECT_EQ(run.watch.survey().batches, 1000);
  EXPECT_TRUE(run.watch.survey().complete);
  EXPECT_TRUE(run.watch.survey().largest_traced);
}

TEST(Watch, TriesNothingWhereBatchesAreAlike) {
  const LoaderRun run(std::vector<std::int64_t>(1000, 100), {});
  EXPECT_TRUE(run.tried.empty());
  EXPECT_FALSE(run.watch.survey().sizes_differ);
}

TEST(Watch, ASecondOfLookingAheadIsTenThousandSamples) {
  const LoaderRun run(std::vector<std::int64_t>(50'000, 100), {.look_ahead = effort_of_seconds(1)});
  EXPECT_EQ(run.watch.survey().batches, 4 + 10'000);
  EXPECT_FALSE(run.watch.survey().complete);
}

TEST(Watch, ALongSleepAfterTheAnswerEndsTheRun) {
  Watch watch;
  watch.configure({.further = true});
  EXPECT_EQ(watch.before_sleep(3600), Directive::go_on);
  for (std::size_t step = 1; step <= 5; ++step)
    watch.at_boundary(StepRule::optimizer, 'a', {.events = step, .launches = step, .shapes = step});
  EXPECT_EQ(watch.state(), WatchState::confirming);
  EXPECT_EQ(watch.before_sleep(1), Directive::go_on);
  EXPECT_EQ(watch.before_sleep(3600), Directive::stop);
  EXPECT_EQ(watch.steps().value_or(FoundSteps()).steps_run, 5U);
}

}  // namespace
}  // namespace steptime
