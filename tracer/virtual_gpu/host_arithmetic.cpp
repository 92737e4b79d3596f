#include "tracer/virtual_gpu/host_arithmetic.h"

#include <ATen/EmptyTensor.h>

#include "tracer/virtual_gpu/host_memory.h"
#include "tracer/virtual_gpu/host_sizes.h"
#include "tracer/virtual_gpu/host_weights.h"
#include "tracer/virtual_gpu/layouts.h"
#include "tracer/virtual_gpu/session.h"
#include "tracer/virtual_gpu/shape_rules.h"

namespace steptime::vgpu {
namespace {

std::atomic<bool> skipping_arithmetic = false;

bool is_large_and_needs_no_gradient(const Call& call) {
  const bool records_gradients =
      c10::GradMode::is_enabled() && !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
  bool large = false;
  bool needs_gradient = false;
  for_each_tensor(call.arguments, [&](const at::Tensor& tensor) {
    large = large || (tensor.is_floating_point() && tensor.numel() >= large_host_elements);
    needs_gradient = needs_gradient || (records_gradients && tensor.requires_grad());
  });
  return large && !needs_gradient;
}

at::Tensor made_up_result(const at::Tensor& layout) {
  const PlainDispatch plain;
  at::Tensor result = at::detail::empty_strided_cpu(layout.sizes(), layout.strides(), layout.scalar_type());
  if (result.is_floating_point() && result.numel() < large_host_elements) return result.fill_(1);
  leave_unfilled(result);
  return result;
}

// What it writes stays as it is, but for a large tensor that it replaces whole, which may be fresh from malloc.
std::optional<Values> skip_writing(const Call& call) {
  if (!call.writes(0) || !call.arguments[0].isTensor() || call.schema().returns().size() > 1) return std::nullopt;
  const at::Tensor& self = call.arguments[0].toTensor();
  if (call.is(Trait::overwrites) && self.nbytes() == self.storage().nbytes()) {
    leave_unfilled(self);
  } else if (!self.is_floating_point()) {
    return std::nullopt;
  }
  return Values(call.schema().returns().size(), self);
}

}  // namespace

bool set_skipping_host_arithmetic(bool skipping) {
  allow_huge_host_tensors(skipping);
  return skipping_arithmetic.exchange(skipping);
}

bool is_skipping_host_arithmetic() { return skipping_arithmetic; }

std::optional<Values> skip_host_arithmetic(const Call& call) {
  if (!skipping_arithmetic || !is_large_and_needs_no_gradient(call)) return std::nullopt;
  if (call.schema().is_mutable()) return skip_writing(call);
  // The size of a selection by a mask is known only from the mask's values.
  const auto layout_of = [&](const at::Tensor& tensor) {
    const bool selects = call.name() == "aten::index" && tensor.scalar_type() == c10::kBool && tensor.dim() == 1;
    if (selects) return shaped({tensor.sum().item<std::int64_t>()}, c10::kLong);
    return at::Tensor(at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
  };
  try {
    Values arguments;
    Values results = run_on(c10::kMeta, call, layout_of, arguments);
    for (c10::IValue& result : results) result = map_tensors(result, made_up_result);
    return results;
  } catch (const std::exception&) {
    return std::nullopt;  // its shapes depend on values, or the real kernel has an error to report
  }
}

}  // namespace steptime::vgpu
