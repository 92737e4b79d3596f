// Communication between GPUs: what a collective moves, over which links, and how long that takes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "steptime/cost.h"

namespace steptime {

// In a trace it is the operator "nccl::all_reduce" or the like.
struct Collective {
  // `rooted` is a broadcast or a reduce. A gather or a scatter loads its root's links as an all-to-all does.
  enum class Kind : std::uint8_t { all_reduce, all_gather, reduce_scatter, all_to_all, rooted, send_receive };

  Kind kind = Kind::all_reduce;
  Bytes bytes;                      // as nccl-tests counts them: for an all-gather, the gathered size
  std::vector<std::int64_t> ranks;  // in the world

  // What crosses each GPU's links in one direction, over `bytes`.
  [[nodiscard]] double traffic_factor() const;
};

// By its name in a trace, without "nccl::".
[[nodiscard]] std::optional<Collective::Kind> kind_of_collective(std::string_view name);

// Nothing for any other operator. Throws InputError for arguments that no collective has.
[[nodiscard]] std::optional<Collective> collective_of(const Operator& op);

// The links of a run, with nothing left to choose. Rates are for one direction.
struct Fabric {
  int gpus_per_node = 1;
  int nvlink_gpus = 1;  // consecutive ranks that NVLink joins; it may span nodes
  PerSecond<Bytes> nvlink;
  PerSecond<Bytes> pcie;
  PerSecond<Bytes> network;  // of a node
  Capability capability;
  int sm_count = 1;
  double clock_mhz = 0;  // 0 where unknown
  bool uses_libfabric = false;
  std::vector<LinkTimings> timings{};  // the user's own
};

// Throws Unsupported where the device lacks the interconnect that its cluster asks for.
[[nodiscard]] Fabric fabric_of(const Device& device, World world);

enum class Link : std::uint8_t { nvlink, pcie, network };

[[nodiscard]] std::string_view name_of(Link link);

// The farthest-reaching kind of link that the collective needs.
[[nodiscard]] Link link_of(const Fabric& fabric, const Collective& collective);

// The factors between which a collective's true time lies four times in five.
[[nodiscard]] std::array<double, 2> range_factors_of(Link link);

// Throws InputError, naming `origin`.
[[nodiscard]] std::vector<LinkTimings> link_timings_in(std::string_view log, std::string_view origin);

// Whether the user's timings cover this kind of link.
[[nodiscard]] bool is_timed(const Fabric& fabric, Link link);

// The bytes a second of a node that explain the largest message of the timings; the fabric's own if they cannot tell.
[[nodiscard]] double network_rate_in(Fabric fabric, const LinkTimings& timings);

// Fitted, or at the links' datasheet rates. No kernel where the group has one member.
[[nodiscard]] OperatorCost collective_cost(const Fabric& fabric, const Collective& collective, bool fitted);

}  // namespace steptime
