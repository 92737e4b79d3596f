// Plays seeded training loops into the recorder, and holds the step that it finds against what each loop was made of.
#include <gtest/gtest.h>

#include <random>

#include "operator_builder.h"
#include "steptime/device.h"
#include "tracer/recording/recorder.h"

namespace steptime::test {
namespace {

struct Loop {
  int micro_batches = 1;
  int groups = 1;      // optimizer calls in one update
  int optimizers = 1;  // that those calls take turns with
  int validation_passes = 0;
  int warm_up_steps = 0;  // with smaller batches
  int period = 0;         // of `rare_passes`
  int rare_passes = 0;
  int growth = 0;  // rows that each step adds
  int steps = 100'000;
};

constexpr std::int64_t full_rows = 64;

class LoopPlayer {
 public:
  explicit LoopPlayer(const Loop& loop, std::size_t least_steps = 0) {
    recorder_.watch.configure({.further = true, .least_steps = least_steps});
    for (int key = 0; key < loop.optimizers; ++key) recorder_.watch.expect_optimizer(key + 1);
    for (int i = 0; i < loop.validation_passes; ++i) pass(StepRule::forward, full_rows / 2);
    for (int step = 0; step < loop.steps && recorder_.watch.state() != WatchState::done; ++step) {
      for (int i = 0; loop.period > 0 && step % loop.period == 0 && i < loop.rare_passes; ++i)
        pass(StepRule::forward, full_rows);
      const std::int64_t rows =
          step < loop.warm_up_steps ? full_rows / 4 : full_rows + (std::int64_t{step} * loop.growth);
      for (int i = 0; i < loop.micro_batches; ++i) {
        pass(StepRule::forward, rows);
        pass(StepRule::backward, rows);
      }
      for (int group = 0; group < loop.groups; ++group) pass(StepRule::optimizer, 1, (group % loop.optimizers) + 1);
    }
    trace = recorder_.finish("generated", "");
  }

  // Over all launches of the mean step.
  [[nodiscard]] double mean_rows() const {
    double rows = 0;
    double weights = 0;
    for (const Step& step : trace.steps) {
      weights += step.weight;
      for (const Event& event : step.events) {
        if (const auto* launch = std::get_if<Launch>(&event))
          rows += step.weight * static_cast<double>(trace.operators.at(launch->op).outputs.at(0).sizes.at(0));
      }
    }
    return rows / weights;
  }

  [[nodiscard]] std::string headlines() const {
    std::string text;
    for (const Assumption& assumption : trace.assumptions) text += assumption.headline;
    return text;
  }

  Trace trace;

 private:
  void pass(StepRule rule, std::int64_t rows, std::uint64_t key = 0) {
    const auto [known, is_new] = operators_.try_emplace(rows);
    if (is_new)
      known->second = recorder_.log.add_operator(Op("relu").with("self", tensor({rows})).gives(tensor({rows})));
    const std::int64_t block = recorder_.allocate(rows << 20U, 0);
    recorder_.launch(known->second, {.in_backward = rule == StepRule::backward});
    recorder_.log.free(block, rows << 20U);
    recorder_.boundary(rule, key);
  }

  Recorder recorder_{find_device("h100").identity};
  std::map<std::int64_t, int> operators_;
};

class GeneratedLoop : public testing::TestWithParam<int> {
 protected:
  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }

  Loop any_loop() {
    Loop loop{.micro_batches = between(1, 12), .groups = between(1, 8)};
    loop.optimizers = between(0, 1) == 0 ? 1 : loop.groups;
    return loop;
  }

  static double rows_of(const Loop& loop) { return (2.0 * full_rows * loop.micro_batches) + loop.groups; }

 private:
  std::mt19937 random_{static_cast<std::uint32_t>(GetParam())};
};

INSTANTIATE_TEST_SUITE_P(Seeds, GeneratedLoop, testing::Range(0, 12));

TEST_P(GeneratedLoop, AStepIsAllItsMicroBatchesAndAllItsGroups) {
  Loop loop = any_loop();
  loop.micro_batches *= between(1, 150);
  const LoopPlayer run(loop);
  EXPECT_EQ(run.mean_rows(), rows_of(loop));
  EXPECT_EQ(run.headlines(), "");
  EXPECT_FALSE(run.trace.watched.may_need_more);
}

TEST_P(GeneratedLoop, ValidationAndWarmUpAreLeftOut) {
  Loop loop = any_loop();
  loop.validation_passes = between(0, 3000);
  loop.warm_up_steps = between(1, 900);
  const LoopPlayer run(loop);
  EXPECT_EQ(run.mean_rows(), rows_of(loop));
  EXPECT_GT(run.trace.watched.steps, loop.warm_up_steps);
}

TEST_P(GeneratedLoop, AStepBearsItsShareOfPeriodicWork) {
  Loop loop = any_loop();
  loop.period = between(2, 200);
  loop.rare_passes = between(1, 300);
  loop.warm_up_steps = between(0, 20);
  EXPECT_NEAR(LoopPlayer(loop).mean_rows(), rows_of(loop) + (1.0 * full_rows * loop.rare_passes / loop.period), 1e-6)
      << loop.period << ' ' << loop.rare_passes << ' ' << loop.warm_up_steps << ' ' << loop.micro_batches;
}

TEST_P(GeneratedLoop, AShortRunHasTheSameStep) {
  Loop loop = any_loop();
  loop.steps = between(2, 30);
  EXPECT_EQ(LoopPlayer(loop).mean_rows(), rows_of(loop));
}

TEST_P(GeneratedLoop, GrowthIsNeverCalledSteady) {
  Loop loop = any_loop();
  loop.micro_batches *= 20;
  loop.growth = between(1, 9);
  const LoopPlayer run(loop);
  EXPECT_TRUE(run.trace.watched.may_need_more);
  EXPECT_EQ(run.headlines(), "steps keep growing");
  const double mean_growth = loop.growth * static_cast<double>(run.trace.watched.steps) / 2;
  EXPECT_NEAR(run.mean_rows(), rows_of(loop) + (2 * mean_growth * loop.micro_batches), 1e-3);
}

TEST(GeneratedLoops, WatchingLongerFindsALateChange) {
  const Loop loop{.warm_up_steps = 5000};
  EXPECT_EQ(LoopPlayer(loop).mean_rows(), (2 * 16) + 1);
  EXPECT_EQ(LoopPlayer(loop, 6000).mean_rows(), (2 * 64) + 1);
}

TEST(GeneratedLoops, AnUpdateThatNeverComesIsAHeadline) {
  EXPECT_EQ(LoopPlayer({.groups = 0, .steps = 2000}).headlines(), "one micro-batch only");
  EXPECT_EQ(LoopPlayer({.validation_passes = 2000, .steps = 0}).headlines(), "no training step seen");
}

TEST(ModuleStack, TheLargestInputHasTheMostElements) {
  ModuleStack modules;
  modules.calls = {{.input = {.shape = {128, 128}}}, {.input = {.shape = {8, 8192}}}, {}};
  EXPECT_EQ(modules.largest_input(0, 1), "8 x 8192");
  EXPECT_EQ(modules.largest_input(1, 2), "");
}

}  // namespace
}  // namespace steptime::test
