#include "estimator/runner/observer.h"

#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <chrono>
#include <unordered_map>

#include "tracer/virtual_gpu/call.h"
#include "tracer/virtual_gpu/session.h"

namespace steptime::real {
namespace {

using Clock = std::chrono::steady_clock;

struct Observation {
  c10::DeviceType device = c10::kCPU;
  at::CallbackHandle callback = 0;
  std::atomic<bool> active = false;
  std::vector<double> launch_seconds;  // under the session's lock
};

// Never destroyed, like the allocator below: tensors are freed until the process ends.
Observation& observation() {
  static auto* state = new Observation;
  return *state;
}

class CountingAllocator final : public c10::Allocator {
 public:
  static CountingAllocator& get() {
    static auto* allocator = new CountingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t size) override {
    void* data = inner_->raw_allocate(size);
    if (data != nullptr) {
      Block block{.bytes = static_cast<std::int64_t>(size)};
      if (observation().active) block.number = vgpu::SessionLock()->recorder.allocate(block.bytes, 0);
      const std::scoped_lock lock(mutex);
      blocks_[data] = block;
      peak = std::max(peak, bytes += block.bytes);
    }
    return {data, data, &release, c10::kCPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, std::size_t count) const override {
    default_copy_data(target, source, count);
  }

  std::mutex mutex;
  std::int64_t bytes = 0;
  std::int64_t peak = 0;

 private:
  struct Block {
    std::int64_t bytes = 0;
    std::optional<std::int64_t> number;  // the recorder's
  };

  static void release(void* data) {
    CountingAllocator& self = get();
    Block block;
    {
      const std::scoped_lock lock(self.mutex);
      if (const auto node = self.blocks_.extract(data)) block = node.mapped();
      self.bytes -= block.bytes;
    }
    if (block.number && observation().active) vgpu::SessionLock()->recorder.log.free(*block.number, block.bytes);
    self.inner_->raw_deallocate(data);
  }

  c10::Allocator* inner_ = c10::GetCPUAllocator();
  std::unordered_map<void*, Block> blocks_;
};

enum class Role : std::uint8_t {
  launch,     // recorded, with whatever it calls
  free,       // a view, an allocation or a question
  composite,  // recorded as the calls that it makes
};

// The virtual GPU draws the same line, so that the two traces can be compared.
Role role_of(const c10::OperatorHandle& op, c10::DeviceType device) {
  using c10::DispatchKey;
  const std::string& name = op.schema().name();
  const bool cuda = device == c10::kCUDA;
  // Autocast casts the arguments, and then calls the operator again with itself switched off.
  if (at::autocast::is_autocast_enabled(device) &&
      op.hasKernelForDispatchKey(cuda ? DispatchKey::AutocastCUDA : DispatchKey::AutocastCPU)) {
    return Role::composite;
  }
  if (has_trait(name, Trait::whole_call) || has_trait(name, Trait::foreach)) return Role::launch;
  if (has_trait(name, Trait::no_work)) return Role::free;
  if (name == "aten::equal" || !op.hasKernelForDispatchKey(cuda ? DispatchKey::CUDA : DispatchKey::CPU))
    return Role::composite;
  return vgpu::returns_a_view(op.schema()) ? Role::free : Role::launch;
}

// Within a call that is recorded whole, only the copies that give a library its layouts are seen: the virtual GPU
// records those too.
enum class Seen : std::uint8_t { all, copies, nothing };

struct OpenCall final : at::ObserverContext {
  Role role = Role::composite;
  Seen outside = Seen::all;
  std::optional<c10::OperatorHandle> op;
  vgpu::Values arguments;
  Clock::time_point began;
};

thread_local int open_calls = 0;
thread_local Seen seen = Seen::all;

bool takes_only_some_layouts(std::string_view name) {
  return std::ranges::any_of(std::array{Trait::cublas, Trait::convolution, Trait::norm, Trait::softmax},
                             [&](Trait trait) { return has_trait(name, trait); });
}

std::unique_ptr<at::ObserverContext> on_call(const at::RecordFunction& function) {
  if (seen == Seen::nothing || !observation().active) return nullptr;
  if (seen == Seen::copies && std::string_view(function.name()) != "aten::clone") return nullptr;
  auto call = std::make_unique<OpenCall>();
  if (const auto name = function.operator_name()) call->op = c10::Dispatcher::singleton().findSchema(*name);
  if (!call->op) return nullptr;
  call->role = role_of(*call->op, observation().device);
  if (call->role == Role::launch) call->arguments.assign(function.inputs().begin(), function.inputs().end());
  if (open_calls++ == 0) vgpu::count_host_call();
  const bool may_copy = observation().device == c10::kCUDA && takes_only_some_layouts(function.name());
  call->outside = std::exchange(seen, call->role == Role::composite ? Seen::all
                                      : may_copy                    ? Seen::copies
                                                                    : Seen::nothing);
  call->began = Clock::now();
  return call;
}

// Sparse and nested tensors have no strides to record; their operators' time counts as the host's.
bool is_recordable(std::span<const c10::IValue> arguments, std::span<const c10::IValue> results) {
  bool on_device = false;
  bool strided = true;
  const auto look = [&](const at::Tensor& tensor) {
    on_device = on_device || tensor.device().type() == observation().device;
    strided = strided && tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_meta() &&
              tensor.has_storage() && !tensor.key_set().has(c10::DispatchKey::Python);
  };
  vgpu::for_each_tensor(arguments, look);
  vgpu::for_each_tensor(results, look);
  return on_device && strided;
}

void warn_of_other_gpu(const at::Tensor& tensor) {
  if (!tensor.is_cuda() || tensor.get_device() == 0) return;
  vgpu::assume(
      "measurement",
      "The script uses a GPU other than the first, which is the one timed. Choose one with CUDA_VISIBLE_DEVICES.", "",
      /*warning=*/true);
}

void on_return(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) return;
  auto& open = static_cast<OpenCall&>(*context);
  const std::chrono::duration<double> took = Clock::now() - open.began;
  const std::span<const c10::IValue> results = function.outputs();
  --open_calls;
  // A call that threw has no results.
  if (open.role == Role::launch && open.op && results.size() == open.op->schema().returns().size() &&
      open.arguments.size() == open.op->schema().arguments().size() && is_recordable(open.arguments, results)) {
    vgpu::for_each_tensor(results, warn_of_other_gpu);
    const vgpu::Call call{.op = *open.op, .arguments = open.arguments};
    vgpu::record_launch(call, vgpu::Signature(call), results);
    const vgpu::SessionLock session;
    observation().launch_seconds.push_back(took.count());
  }
  seen = open.outside;
}

}  // namespace

void begin_observing(const GpuIdentity& device) {
  Observation& state = observation();
  vgpu::open_session(device, nullptr);
  vgpu::SessionLock()->recorder.keeps_last_steps = true;
  state.device = is_cuda(device) ? c10::kCUDA : c10::kCPU;
  if (state.device == c10::kCPU) c10::SetCPUAllocator(&CountingAllocator::get(), /*priority=*/1);
  // A DataLoader's worker is not observed, and must not inherit a lock that another thread holds.
  ::pthread_atfork([] { CountingAllocator::get().mutex.lock(); }, [] { CountingAllocator::get().mutex.unlock(); },
                   [] {
                     observation().active = false;
                     CountingAllocator::get().mutex.unlock();
                   });
  state.active = true;
  state.callback = at::addGlobalCallback(at::RecordFunctionCallback(on_call, on_return)
                                             .needsInputs(true)
                                             .needsOutputs(true)
                                             .scopes({at::RecordScope::FUNCTION}));
}

void stop_observing() {
  if (observation().active.exchange(false)) at::removeCallback(observation().callback);
}

std::vector<double> launch_seconds() {
  const vgpu::SessionLock session;
  return observation().launch_seconds;
}

std::int64_t cpu_bytes() {
  const std::scoped_lock lock(CountingAllocator::get().mutex);
  return CountingAllocator::get().bytes;
}

std::int64_t cpu_peak_bytes() {
  const std::scoped_lock lock(CountingAllocator::get().mutex);
  return CountingAllocator::get().peak;
}

void reset_cpu_peak() {
  CountingAllocator& allocator = CountingAllocator::get();
  const std::scoped_lock lock(allocator.mutex);
  allocator.peak = allocator.bytes;
}

}  // namespace steptime::real
