#include "steptime/timeline.h"

#include <gtest/gtest.h>

namespace steptime {
namespace {

// Round numbers: a launch takes the host 1 s, and nothing else takes it any time.
constexpr HostModel host{
    .call = {}, .launch = Seconds{1}, .further_launch = Seconds{1}, .kernel_gap = {}, .wake_up = {}};

enum SampleOp : std::uint8_t { slow, fast, upload, many, reduce, hungry_reduce };

StepTiming timing_of(std::vector<Event> events, const HostModel& model = host, World world = {}) {
  const std::vector<OperatorCost> costs{
      {.kernels = {{.compute = Seconds{10}}}},
      {.kernels = {{.memory = Seconds{0.25}}}},
      {.kernels = {{.transfer = Seconds{6}, .engine = Engine::host_to_device}}},
      {.kernels = {{.latency = Seconds{1}, .launches = 20}}},
      {.kernels = {{.transfer = Seconds{8}, .engine = Engine::links}}},
      {.kernels = {{.transfer = Seconds{8}, .engine = Engine::links, .sm_share = 0.25}}},
  };
  return simulate({.sync_sites = {{}}, .steps = {{.events = std::move(events)}}, .world = world}, costs, model).at(0);
}

TEST(Timeline, StepsFollowOneAnother) {
  const struct {
    const char* name;
    std::vector<Event> events;
    double step, gpu_busy, host;
  } cases[] = {
      {"the GPU hides the host", {Launch{slow}, Launch{fast}, Launch{fast}}, 10.5, 10.5, 3},
      {"launch-bound", {Launch{fast}, Launch{fast}, Launch{fast}}, 3, 0.75, 3},
      {"the last step's kernel hides early launches", {Launch{fast}, Launch{fast}, Launch{slow}}, 10.5, 10.5, 3},
      {"a sync exposes them", {Launch{fast}, Launch{fast}, Launch{slow}, HostSync{}}, 13, 10.5, 3},
      {"a copy on the same stream waits its turn", {Launch{upload}, Launch{slow}}, 16, 16, 2},
      {"on another it overlaps", {Launch{.op = slow}, Launch{.op = upload, .stream = 1}, HostSync{}}, 11, 10, 2},
      {"unless an event orders them",
       {Launch{slow}, EventRecord{0, 0}, EventWait{0, 1}, Launch{.op = upload, .stream = 1}, HostSync{}},
       17,
       16,
       2},
      {"kernels of two streams share the GPU", {Launch{.op = slow}, Launch{.op = slow, .stream = 1}}, 20, 20, 2},
      {"an operator of many launches", {Launch{many}}, 20, 1, 20},
  };
  for (const auto& [name, events, step, gpu_busy, host_time] : cases) {
    const StepTiming timing = timing_of(events);
    EXPECT_NEAR(timing.step.count(), step, 1e-9) << name;
    EXPECT_NEAR(timing.gpu_busy.count(), gpu_busy, 1e-9) << name;
    EXPECT_NEAR(timing.host.count(), host_time, 1e-9) << name;
  }
}

TEST(Timeline, CollectivesRunBesideTheMainStream) {
  constexpr HostModel no_host{.call = {}, .launch = {}, .further_launch = {}, .kernel_gap = {}, .wake_up = {}};
  const auto beside = [](SampleOp op, int stream = 1) { return Launch{.op = op, .stream = stream}; };
  const struct {
    const char* name;
    std::vector<Event> events;
    double step;
  } cases[] = {
      {"hidden", {Launch{slow}, Launch{slow}, beside(reduce)}, 20},
      {"exposed on the main stream", {Launch{slow}, Launch{slow}, Launch{reduce}}, 28},
      {"after the last kernel", {Launch{slow}, Launch{slow}, EventRecord{0, 0}, EventWait{0, 1}, beside(reduce)}, 28},
      {"two groups share the links", {Launch{fast}, Launch{fast}, beside(reduce), beside(reduce, 2)}, 16},
      {"its SMs are lost to earlier kernels", {Launch{slow}, Launch{slow}, beside(hungry_reduce)}, 22},
      {"and to later ones", {beside(hungry_reduce), Launch{slow}, Launch{slow}}, 22},
      {"a prefetch's copy does not queue behind the main stream",
       {Launch{slow}, Launch{slow}, Launch{fast}, beside(fast), beside(reduce)},
       20.5},
      {"nor does what follows a collective hold it up",
       {beside(reduce), beside(fast), Launch{slow}, Launch{fast}, Launch{fast}},
       10.75},
  };
  for (auto [name, events, step] : cases) {
    events.emplace_back(HostSync{});
    EXPECT_NEAR(timing_of(events, no_host, {.gpus = 2}).step.count(), step, 1e-9) << name;
  }
}

TEST(Timeline, AGraphIsLaunchedOnce) {
  HostModel graphs = host;
  graphs.graph_launch = Seconds{0.5};
  graphs.graph_node = {};
  const Launch later{.op = fast, .graph = GraphPart::later};
  const StepTiming timing = timing_of({Launch{.op = fast, .graph = GraphPart::first}, later, later, later}, graphs);
  EXPECT_DOUBLE_EQ(timing.host.count(), 0.5);
  EXPECT_DOUBLE_EQ(timing.step.count(), 1);
}

TEST(Timeline, UnderXlaOperatorsRunWhenAValueIsNeeded) {
  HostModel xla = host;
  xla.gathers_graphs = true;
  xla.graph_launch = Seconds{0.5};
  xla.graph_node = {};
  const Trace trace{.operators = {{.name = "aten::mm"}},
                    .sync_sites = {{.cause = "copy to the GPU"}, {.cause = ".item()"}},
                    .steps = {{.events = {Launch{}, HostSync{.site = 0}, Launch{}, HostSync{.site = 1}}}}};
  const std::vector<OperatorCost> costs{{.kernels = {{.compute = Seconds{10}}}}};
  // The host notes both operators in 2 s, and launches their graph in 0.5 s. The copy does not cut the graph.
  const StepTiming timing = simulate(trace, costs, xla).at(0);
  EXPECT_DOUBLE_EQ(timing.step.count(), 22.5);
  EXPECT_EQ(timing.waits, (std::vector{Seconds{0}, Seconds{20}}));
  const KernelSpan second = schedules(trace, costs, xla).at(0).kernels.at(1);
  EXPECT_EQ(std::tuple(second.event, second.host_start, second.start), std::tuple(2U, Seconds{1}, Seconds{12.5}));
}

TEST(Timeline, BlockingLaunchesAddHostAndGpu) {
  HostModel blocking = host;
  blocking.blocking_launches = true;
  const StepTiming timing = timing_of({Launch{slow}, Launch{fast}, Launch{fast}}, blocking);
  EXPECT_DOUBLE_EQ(timing.step.count(), 13.5);
  EXPECT_EQ(timing.host_syncs, 3);
}

TEST(Timeline, PhasesAndWaitsAreAttributed) {
  const StepTiming timing = timing_of({Launch{.op = fast}, Launch{.op = slow, .phase = Phase::backward},
                                       Launch{.op = fast, .phase = Phase::optimizer}, HostSync{}});
  EXPECT_EQ(timing.phases, (std::array{Seconds{1.25}, Seconds{10.75}, Seconds{0.25}}));
  EXPECT_DOUBLE_EQ(timing.waits.at(0).count(), 9.25);
}

TEST(Timeline, AnEventIsWaitedForAlone) {
  const StepTiming timing = timing_of({Launch{fast}, EventRecord{0, 0}, Launch{slow}, HostSync{.event = 0}});
  EXPECT_DOUBLE_EQ(timing.step.count(), 10.25);
}

TEST(Timeline, GenerationSplitsAtTheFirstToken) {
  const GenerationTiming generation =
      timing_of({TokenMark{0}, Launch{slow}, HostSync{}, TokenMark{1}, Launch{fast}, HostSync{}, TokenMark{2}})
          .generation;
  EXPECT_DOUBLE_EQ(generation.prefill.count(), 11);
  EXPECT_DOUBLE_EQ(generation.decode.count(), 1.25);
}

TEST(Timeline, AFullQueueMakesRoomAsEachLaunchEnds) {
  // One entry stands for 100 launches of 10 s. The host goes on once 91 have ended, and so keeps the GPU fed.
  HostModel model = host;
  model.queue_depth = 10;
  const std::vector<OperatorCost> costs{{.kernels = {{.compute = Seconds{1000}, .launches = 100}}},
                                        {.kernels = {{.compute = Seconds{10}}}}};
  const StepTiming timing =
      simulate({.sync_sites = {{}}, .steps = {{.events = {Launch{0}, Launch{1}, HostSync{}}}}}, costs, model).at(0);
  EXPECT_NEAR(timing.waits.at(0).count(), 100, 1e-6);
}

}  // namespace
}  // namespace steptime
