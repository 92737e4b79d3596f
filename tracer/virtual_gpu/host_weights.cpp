#include "tracer/virtual_gpu/host_weights.h"

#include <ATen/ops/empty_like.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <unordered_map>

#include "tracer/virtual_gpu/allocator.h"
#include "tracer/virtual_gpu/host_arithmetic.h"
#include "tracer/virtual_gpu/host_memory.h"
#include "tracer/virtual_gpu/host_sizes.h"
#include "tracer/virtual_gpu/session.h"

namespace steptime::vgpu {
namespace {

constexpr std::size_t really_filled_bytes = std::size_t{256} << 20U;

struct UnfilledStorages {
  std::mutex mutex;
  std::size_t filled = 0;
  // The weak reference keeps the address from being reused for another storage.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
};

UnfilledStorages& unfilled() {
  static auto* state = new UnfilledStorages;
  return *state;
}

bool is_large_on_host(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return impl.is_cpu() && !impl.is_python_dispatch() && impl.has_storage() &&
         tensor.storage().nbytes() >= large_host_bytes;
}

// Not memory shared with numpy, a file or another process.
bool owns_whole_storage(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const bool is_own = is_own_host_memory(storage.data_ptr()) || is_pinned_address(storage.data());
  return is_own && tensor.is_non_overlapping_and_dense() && tensor.nbytes() == storage.nbytes();
}

bool is_unfilled(const at::Tensor& tensor) {
  if (!is_large_on_host(tensor)) return false;
  const std::scoped_lock lock(unfilled().mutex);
  return unfilled().storages.contains(tensor.storage().unsafeGetStorageImpl());
}

void set_unfilled(const at::Tensor& tensor, bool is) {
  const std::scoped_lock lock(unfilled().mutex);
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  if (is) {
    unfilled().storages.emplace(storage, tensor.storage().getWeakStorageImpl());
  } else {
    unfilled().storages.erase(storage);
  }
}

at::Tensor as_unfilled(const at::Tensor& tensor) {
  zero_without_touching(tensor);
  set_unfilled(tensor, true);
  return tensor;
}

bool budget_is_spent(std::size_t more_bytes) {
  const std::scoped_lock lock(unfilled().mutex);
  return (unfilled().filled += more_bytes) > really_filled_bytes;
}

bool is_arithmetic_on_itself(const Call& call) {
  int tensors = 0;
  for_each_tensor(call.arguments, [&](const at::Tensor& tensor) { tensors += tensor.dim() > 0 ? 1 : 0; });
  return tensors == 1 && call.op.hasTag(at::Tag::pointwise);
}

}  // namespace

void reset_host_weights() {
  set_skipping_host_arithmetic(false);
  const std::scoped_lock lock(unfilled().mutex);
  unfilled().filled = 0;
  unfilled().storages.clear();
}

bool touches_large_host_tensor(const Call& call) {
  return !call.arguments.empty() && call.arguments[0].isTensor() && call.arguments[0].toTensor().defined() &&
         is_large_on_host(call.arguments[0].toTensor());
}

std::optional<Values> skip_host_initialisation(const Call& call) {
  const at::Tensor& self = call.arguments[0].toTensor();
  const std::string& name = call.name();
  if (!self.is_floating_point() && name != "aten::copy_") return std::nullopt;  // deepcopy copies bytes
  const bool random = name == "aten::uniform_" || name == "aten::normal_";
  if (random && owns_whole_storage(self) && budget_is_spent(self.nbytes())) {
    assume("host", "Random host tensors past the first 256 MiB are not filled, and read as zeros on the CPU.", "");
    return Values{as_unfilled(self)};
  }
  if (name == "aten::copy_" && is_unfilled(call.arguments[1].toTensor()) && owns_whole_storage(self))
    return Values{as_unfilled(self)};
  if (!is_unfilled(self)) return std::nullopt;
  if (!call.writes(0)) {
    const bool scales =
        (name == "aten::mul" || name == "aten::div") && !call.schema().is_mutable() && is_arithmetic_on_itself(call);
    if (scales && !(c10::GradMode::is_enabled() && self.requires_grad()))
      return Values{as_unfilled(at::empty_like(self))};
    return std::nullopt;
  }
  if (random || name == "aten::zero_" || is_arithmetic_on_itself(call)) return Values{self};
  set_unfilled(self, false);  // it is about to hold real data
  return std::nullopt;
}

std::optional<Values> skip_made_up_arithmetic(const Call& call) {
  const bool in_optimizer = SessionLock()->recorder.in_optimizer();
  if (in_optimizer && call.is(Trait::fused_optimizer) && call.schema().returns().empty()) return Values{};
  if (auto results = skip_host_arithmetic(call)) return results;
  if (!touches_large_host_tensor(call)) return std::nullopt;
  const at::Tensor& self = call.arguments[0].toTensor();
  bool needs_gradient = false;
  bool reads_made_up = false;
  bool are_alike = true;
  for_each_tensor(call.arguments, [&](const at::Tensor& tensor) {
    needs_gradient = needs_gradient || (tensor.requires_grad() && c10::GradMode::is_enabled());
    reads_made_up = reads_made_up || (!tensor.is_same(self) && is_unfilled(tensor));
    are_alike = are_alike && (tensor.dim() == 0 || (tensor.sizes() == self.sizes() && tensor.dtype() == self.dtype()));
  });
  if (needs_gradient || !self.is_floating_point() || !(in_optimizer || reads_made_up)) return std::nullopt;
  if (in_optimizer && call.name() == "aten::zero_" && owns_whole_storage(self)) return Values{as_unfilled(self)};
  if (call.writes(0)) return call.op.hasTag(at::Tag::pointwise) ? std::optional(Values{self}) : std::nullopt;
  if (!in_optimizer || !are_alike || call.schema().is_mutable() || !call.is(Trait::arithmetic)) return std::nullopt;
  return Values{as_unfilled(at::empty_like(self))};
}

void leave_unfilled(const at::Tensor& host) {
  zero_without_touching(host);
  if (host.is_floating_point() && is_large_on_host(host) && owns_whole_storage(host)) set_unfilled(host, true);
}

void zero_without_touching(const at::Tensor& host) {
  if (!is_large_on_host(host) || !owns_whole_storage(host)) {
    if (is_skipping_host_arithmetic() && is_large_on_host(host) && host.is_floating_point()) return;
    const PlainDispatch plain;
    host.zero_();
    return;
  }
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  auto* start = static_cast<char*>(host.storage().mutable_data());
  const std::size_t head = page - (reinterpret_cast<std::uintptr_t>(start) % page);
  const std::size_t pages = (host.nbytes() - head) / page * page;
  const bool dropped = ::madvise(start + head, pages, MADV_DONTNEED) == 0;
  std::memset(start, 0, dropped ? head : head + pages);
  std::memset(start + head + pages, 0, host.nbytes() - head - pages);
}

}  // namespace steptime::vgpu
