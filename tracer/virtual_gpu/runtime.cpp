#include "tracer/virtual_gpu/runtime.h"

#include <ATen/Context.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "steptime/error.h"
#include "tracer/format/ranks.h"
#include "tracer/virtual_gpu/allocator.h"
#include "tracer/virtual_gpu/generator.h"
#include "tracer/virtual_gpu/session.h"

namespace steptime::vgpu {
namespace {

c10::Stream stream_numbered(c10::Device device, int id) {
  return c10::Stream(c10::Stream::UNSAFE, device.has_index() ? device : current_gpu(), id);
}

c10::Device change_gpu(c10::Device device) {
  TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal (there is no ", device,
              ": the estimate is for ", device_count.load(), " in a node, which --gpus and --gpus-per-node set)");
  const c10::Device before = current_gpu();
  set_current_gpu(device);
  return before;
}

// An event's handle points at the number of its latest recording.
class VirtualGuard final : public c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
 public:
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(device_count);
  }
  [[nodiscard]] c10::Device getDevice() const override { return current_gpu(); }
  void setDevice(c10::Device device) const override { change_gpu(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { set_current_gpu(device); }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override { return change_gpu(device); }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const noexcept override { return stream_on(device); }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override { return stream_numbered(device, 0); }
  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return stream_numbered(device, 1 + (SessionLock()->streams_created++ % (first_of_pool - 1)));
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    constexpr int pool_size = 32;  // as in PyTorch, which hands them out in turn
    return stream_numbered(device, first_of_pool + (SessionLock()->pool_streams_taken++ % pool_size));
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return exchange_stream(stream);
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*device*/,
              const c10::EventFlag /*flag*/) const override {
    const SessionLock session;
    if (*event == nullptr) *event = new int;
    number_of(*event) = session->events_recorded++;
    session->recorder.log.events.emplace_back(EventRecord{number_of(*event), stream_number(stream)});
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr)
      SessionLock()->recorder.log.events.emplace_back(EventWait{number_of(event), stream_number(stream)});
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<int*>(event);
  }
  bool queryEvent(void* /*event*/) const override { return true; }
  double elapsedTime(void* /*start*/, void* /*end*/, const c10::DeviceIndex /*device*/) const override {
    assume("value", "The time between two CUDA events is taken as 1 ms.", source_location());
    return 1;
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    record_sync("Stream.synchronize()", stream_number(stream));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) record_sync("Event.synchronize()", HostSync::all_streams, number_of(event));
  }
  void synchronizeDevice(const c10::DeviceIndex /*device*/) const override {
    record_sync("synchronize()", HostSync::all_streams);
  }

  // Only some versions declare these, so they cannot be marked as overrides.
  // NOLINTBEGIN(modernize-use-override)
  void waitStream(const c10::Stream& waiter, const c10::Stream& source) const {
    const SessionLock session;
    session->recorder.log.events.emplace_back(EventRecord{session->events_recorded, stream_number(source)});
    session->recorder.log.events.emplace_back(EventWait{session->events_recorded++, stream_number(waiter)});
  }
  [[nodiscard]] void* getStreamNativeHandle(const c10::Stream /*stream*/) const { return nullptr; }
  // NOLINTEND(modernize-use-override)

 private:
  static constexpr int first_of_pool = streams_per_device / 2;

  static int& number_of(void* event) { return *static_cast<int*>(event); }
};

bool torch_is_built_for_cuda = false;

// Claims a recent cuDNN, so that LibTorch picks the operators that it would on a GPU.
struct VirtualHooks final : at::CUDAHooksInterface {
  static constexpr long cudnn_version = 92000;

  static bool is_ampere_or_later() { return SessionLock()->recorder.facts.gpu.capability.major >= 8; }

  void init() const override {}
  [[nodiscard]] bool isBuilt() const override { return torch_is_built_for_cuda || session_is_open(); }
  [[nodiscard]] bool isAvailable() const override { return session_is_open(); }
  [[nodiscard]] bool hasCUDA() const override { return session_is_open(); }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return session_is_open(); }
  [[nodiscard]] int getNumGPUs() const override { return session_is_open() ? device_count.load() : 0; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return static_cast<c10::DeviceIndex>(getNumGPUs()); }
  [[nodiscard]] c10::DeviceIndex current_device() const override { return current_gpu().index(); }
  [[nodiscard]] c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { change_gpu({c10::kCUDA, device}); }
  [[nodiscard]] c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return change_gpu({c10::kCUDA, device}).index();
  }
  [[nodiscard]] c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }
  c10::Device getDeviceFromPtr(void* /*data*/) const override { return current_gpu(); }
  void deviceSynchronize(c10::DeviceIndex /*device*/) const override {
    record_sync("synchronize()", HostSync::all_streams);
  }

  [[nodiscard]] const at::Generator& getDefaultGenerator(c10::DeviceIndex /*device*/) const override {
    return default_gpu_generator();
  }
  [[nodiscard]] at::Generator getNewGenerator(c10::DeviceIndex /*device*/) const override {
    return new_gpu_generator();
  }

  [[nodiscard]] c10::Allocator* getCUDADeviceAllocator() const override { return gpu_allocator(); }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned_address(data); }

  [[nodiscard]] bool hasCUDART() const override { return true; }
  [[nodiscard]] bool hasCuDNN() const override { return true; }
  [[nodiscard]] bool hasCuSOLVER() const override { return true; }
  [[nodiscard]] bool compiledWithCuDNN() const override { return true; }
  [[nodiscard]] bool supportsDilatedConvolutionWithCuDNN() const override { return true; }
  [[nodiscard]] bool supportsDepthwiseConvolutionWithCuDNN() const override { return true; }
  [[nodiscard]] bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return is_ampere_or_later(); }
  [[nodiscard]] bool supportsBFloat16RNNWithCuDNN() const override { return is_ampere_or_later(); }
  [[nodiscard]] long versionCuDNN() const override { return cudnn_version; }
  [[nodiscard]] long versionRuntimeCuDNN() const override { return cudnn_version; }
  [[nodiscard]] long versionCUDART() const override { return 13000; }
  [[nodiscard]] double batchnormMinEpsilonCuDNN() const override { return 0; }
  [[nodiscard]] std::string showConfig() const override { return "  - steptime's virtual GPU\n"; }
};

bool real_cuda_is_in_use(const at::CUDAHooksInterface& hooks) {
  if (!hooks.hasCUDA()) return false;
  for (c10::DeviceIndex device = 0; device < hooks.deviceCount(); ++device) {
    if (hooks.hasPrimaryContext(device)) return true;
  }
  return false;
}

}  // namespace

void install_runtime() {
  const at::CUDAHooksInterface& hooks = at::detail::getCUDAHooks();
  if (real_cuda_is_in_use(hooks)) {
    throw InputError("real CUDA is already initialised in this process; enter VirtualGpu before any use of the GPU");
  }
  torch_is_built_for_cuda = hooks.isBuilt();
  // LibTorch keeps the first hooks object that it made, so ours takes its place in memory.
  static_assert(sizeof(VirtualHooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&hooks)) VirtualHooks;
  c10::impl::device_guard_impl_registry.at(static_cast<std::size_t>(c10::kCUDA)).store(new VirtualGuard);
  c10::SetAllocator(c10::kCUDA, gpu_allocator(), std::numeric_limits<std::uint8_t>::max());
  at::globalContext().lazyInitDevice(c10::kCUDA);
}

}  // namespace steptime::vgpu
