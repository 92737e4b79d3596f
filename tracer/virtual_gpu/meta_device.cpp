#include "tracer/virtual_gpu/meta_device.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "tracer/virtual_gpu/session.h"
#include "tracer/virtual_gpu/values.h"

namespace steptime::vgpu {
namespace {

std::atomic<bool> meta_is_the_gpu = false;
std::atomic<bool> running_a_step = false;

// FakeTensors are meta tensors underneath, and belong to whoever made them.
bool is_plain_meta(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return impl.key_set().has_backend(c10::BackendComponent::MetaBit) && !impl.is_python_dispatch() && impl.has_storage();
}

bool starts_computing(const Call& call) {
  return running_a_step || call.is(Trait::layer) || !SessionLock()->recorder.modules.empty();
}

// In place, so that modules and optimizers keep their references. Views share the storage, and follow when
// used.
void move_to_gpu(const at::Tensor& tensor) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::Storage storage = impl.storage();
  const bool first_use = !storage.device().is_cuda();
  if (first_use) {
    storage.unsafeGetStorageImpl()->set_data_ptr_noswap(gpu_allocator()->allocate(storage.nbytes()));
    storage.unsafeGetStorageImpl()->set_allocator(gpu_allocator());
  }
  const bool allowed = impl.allow_tensor_metadata_change();
  impl.set_allow_tensor_metadata_change(true);
  impl.set_storage_keep_dtype(storage);
  impl.set_allow_tensor_metadata_change(allowed);
  impl._change_backend_component_keys(storage.device());
  if (first_use) forget_values(tensor);
}

}  // namespace

void reset_meta_device() { meta_is_the_gpu = running_a_step = false; }

void set_running_a_step(bool running) { running_a_step = running; }

bool adopt_xla_device(const Call& call) {
  bool adopted = false;
  for (c10::IValue& argument : call.arguments) {
    if (!argument.isDevice() || !argument.toDevice().is_xla()) continue;
    argument = current_gpu();
    adopted = true;
  }
  return adopted;
}

bool adopt_meta_arguments(const Call& call) {
  const auto names_meta = [](const c10::IValue& value) { return value.isDevice() && value.toDevice().is_meta(); };
  bool has_tensor = false;
  for_each_tensor(call.arguments, [&](const at::Tensor& tensor) { has_tensor = has_tensor || is_plain_meta(tensor); });
  if (!has_tensor && !((meta_is_the_gpu || running_a_step) && std::ranges::any_of(call.arguments, names_meta)))
    return false;
  const bool faking = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Meta) ||
                      c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE).has_value();
  if (faking || (!meta_is_the_gpu && !starts_computing(call))) return false;
  meta_is_the_gpu = true;
  for (c10::IValue& argument : call.arguments) {
    if (names_meta(argument)) argument = current_gpu();
    for_each_tensor(argument, [](const at::Tensor& tensor) {
      if (is_plain_meta(tensor)) move_to_gpu(tensor);
    });
  }
  return true;
}

}  // namespace steptime::vgpu
