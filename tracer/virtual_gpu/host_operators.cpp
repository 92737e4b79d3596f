#include "tracer/virtual_gpu/host_operators.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "tracer/virtual_gpu/host_arithmetic.h"
#include "tracer/virtual_gpu/host_sizes.h"
#include "tracer/virtual_gpu/session.h"

namespace steptime::vgpu {
namespace {

thread_local bool loading_data = false;

bool is_plain_host_tensor(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == c10::kStrided && !tensor.is_nested() && tensor.has_storage() &&
         !tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

bool works_on_large_host_tensors(const Call& call) {
  bool large = false;
  bool on_host = true;
  for (const c10::IValue& value : call.arguments) {
    on_host = on_host && (!value.isDevice() || value.toDevice().is_cpu());
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      on_host = on_host && is_plain_host_tensor(tensor);
      large = large || (on_host && tensor.numel() >= large_host_elements);
    });
    if (!on_host) return false;
  }
  const bool is_factory = !call.arguments.empty() && !call.arguments[0].isTensor() && call.has("size");
  return large || (is_factory && call["size"].isIntList() &&
                   c10::multiply_integers(call["size"].toIntVector()) >= large_host_elements);
}

bool is_on_host_subclasses(const Call& call) {
  bool subclass = false;
  bool on_host = true;
  for_each_tensor(call.arguments, [&](const at::Tensor& tensor) {
    on_host = on_host && tensor.key_set().has_backend(c10::BackendComponent::CPUBit);
    subclass = subclass || tensor.unsafeGetTensorImpl()->is_python_dispatch();
  });
  return subclass && on_host && c10::impl::TorchDispatchModeTLS::stack_len() == 0 &&
         SessionLock()->recorder.log.gpu_used();
}

}  // namespace

HostCall host_call_of(const Call& call) {
  if (loading_data || !call.is(Trait::aten)) return HostCall::none;
  if (is_on_host_subclasses(call)) return HostCall::subclass;
  if (!works_on_large_host_tensors(call) || call.is(Trait::no_work)) return HostCall::none;
  if (!is_skipping_host_arithmetic() && !SessionLock()->recorder.log.gpu_used()) return HostCall::none;
  if (!call.op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !call.is(Trait::whole_call))
    return HostCall::composite;
  return returns_a_view(call.schema()) ? HostCall::none : HostCall::kernel;
}

void record_host_operator(const Call& call, std::span<const c10::IValue> results) {
  bool plain = SessionLock()->recorder.log.gpu_used();
  for_each_tensor(results, [&](const at::Tensor& tensor) { plain = plain && is_plain_host_tensor(tensor); });
  if (plain) record_launch(call, Signature(call), results, Place::host);
}

void set_loading_data(bool loading) { loading_data = loading; }

}  // namespace steptime::vgpu
