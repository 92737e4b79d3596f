// What a rank tells the other traced ranks, and waits to hear from them.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <span>

#include "tracer/recording/rank_mail.h"

namespace steptime::vgpu {

// Null where no other rank can be started, as under VirtualGpu.
[[nodiscard]] std::unique_ptr<RankMail>& rank_mail();

// Waits for the other rank, and gives a tensor the values that came. Empty where there is nothing to wait for.
using Arrival = std::function<void()>;

// Starts the rank if it can be traced, and else warns. Ranks here are the world's.
[[nodiscard]] bool meet_peer(int peer);
[[nodiscard]] Arrival send_to(int peer, std::int64_t tag, const at::Tensor& tensor);
[[nodiscard]] Arrival receive_from(int peer, std::int64_t tag, const at::Tensor& tensor);

// Where the root is not traced, each rank keeps its own values.
[[nodiscard]] Arrival share_broadcast(std::span<const std::int64_t> group, int root, const at::Tensor& tensor);

}  // namespace steptime::vgpu
