#include "costmodel/links/collectives.h"

#include <gtest/gtest.h>

#include <cmath>

#include "operator_builder.h"
#include "steptime/report.h"

namespace steptime {
namespace {

using Kind = Collective::Kind;

Collective among(Kind kind, double bytes, int members, int stride = 1) {
  Collective collective{.kind = kind, .bytes = {bytes}};
  for (std::int64_t i = 0; i < members; ++i) collective.ranks.push_back(i * stride);
  return collective;
}

// Nodes of four, with NVLink of 100 B/s, PCIe of 10 B/s and a network of 4 B/s: so slow that latency is nothing.
constexpr Fabric slow_fabric{
    .gpus_per_node = 4, .nvlink_gpus = 4, .nvlink = {100}, .pcie = {10}, .network = {4}, .capability = {8, 0}};

TEST(Collectives, TheRooflineIsTheirTrafficOverTheSlowestLink) {
  Fabric without_nvlink = slow_fabric;
  without_nvlink.nvlink_gpus = 1;
  const struct {
    const char* name;
    Fabric fabric;
    Collective collective;
    Link link;
    double seconds;
  } cases[] = {
      {"an all-gather brings in three quarters", slow_fabric, among(Kind::all_gather, 400, 4), Link::nvlink, 3},
      {"an all-reduce twice that", slow_fabric, among(Kind::all_reduce, 400, 4), Link::nvlink, 6},
      {"a broadcast all of it", slow_fabric, among(Kind::rooted, 400, 4), Link::nvlink, 4},
      {"over PCIe", without_nvlink, among(Kind::all_gather, 400, 4), Link::pcie, 30},
      {"a ring leaves each node once", slow_fabric, among(Kind::reduce_scatter, 400, 8), Link::network, 87.5},
      {"an all-reduce sums in the node first", slow_fabric, among(Kind::all_reduce, 400, 8), Link::network, 100},
      {"one GPU in each node has its own share", slow_fabric, among(Kind::all_reduce, 400, 2, 4), Link::network, 400},
      {"each GPU's all-to-all leaves the node", slow_fabric, among(Kind::all_to_all, 400, 8), Link::network, 200},
  };
  for (const auto& [name, fabric, collective, link, seconds] : cases) {
    EXPECT_EQ(link_of(fabric, collective), link) << name;
    EXPECT_NEAR(collective_cost(fabric, collective, false).kernels.at(0).total().count(), seconds, 1e-3) << name;
  }
  EXPECT_TRUE(collective_cost(slow_fabric, among(Kind::all_reduce, 400, 1), true).kernels.empty());
}

TEST(Collectives, TheFittedTimeGrowsWithTheSizeAndNeverBeatsTheLink) {
  for (const Device& device : test::known_gpus()) {
    for (const int gpus : {2, 8, 64, 1024}) {
      const Fabric fabric = fabric_of(device, world_of(gpus));
      Seconds smaller{};
      for (int power = 0; power < 36; ++power) {
        const Collective gather = among(Kind::all_gather, std::ldexp(1, power), gpus);
        const KernelCost cost = collective_cost(fabric, gather, true).kernels.at(0);
        EXPECT_GE(cost.total(), smaller) << device.identity.id << ' ' << gpus << ' ' << power;
        EXPECT_GE(cost.transfer, collective_cost(fabric, gather, false).kernels.at(0).transfer) << device.identity.id;
        smaller = cost.total();
      }
    }
  }
}

TEST(Collectives, EachGpuHasItsUsualLinks) {
  const auto link_among = [](const char* gpu, int gpus, const Cluster& cluster = {}) {
    Device device = find_device(gpu);
    device.cluster = cluster;
    return link_of(fabric_of(device, world_of(gpus)), among(Kind::all_reduce, 1, gpus));
  };
  EXPECT_EQ(link_among("h100", 8), Link::nvlink);
  EXPECT_EQ(link_among("h100", 8, {.gpus_per_node = 4}), Link::network);
  EXPECT_EQ(link_among("gb200", 72), Link::nvlink);
  EXPECT_EQ(link_among("h100-nvl", 4), Link::pcie);
  EXPECT_EQ(link_among("3090", 2), Link::pcie);
  EXPECT_EQ(link_among("3090", 2, {.interconnect = "nvlink"}), Link::nvlink);
}

}  // namespace
}  // namespace steptime
