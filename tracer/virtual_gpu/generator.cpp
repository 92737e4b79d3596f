#include "tracer/virtual_gpu/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>

#include "tracer/virtual_gpu/session.h"

namespace steptime::vgpu {
namespace {

constexpr std::uint64_t numbers_per_draw = 4;

class VirtualGenerator final : public c10::GeneratorImpl {
 public:
  VirtualGenerator() : c10::GeneratorImpl({c10::kCUDA, 0}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(std::uint64_t seed) override { state_ = {seed, 0}; }
  [[nodiscard]] std::uint64_t current_seed() const override { return state_[0]; }
  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return current_seed();
  }
  void set_offset(std::uint64_t offset) override {
    TORCH_CHECK(offset % numbers_per_draw == 0, "offset must be a multiple of 4");
    state_[1] = offset;
  }
  [[nodiscard]] std::uint64_t get_offset() const override { return state_[1]; }

  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(state_)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state_.data(), sizeof(state_));
    return bytes.getIntrusivePtr();
  }
  // The offset may be absent.
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    const auto size = static_cast<std::size_t>(bytes.numel());
    TORCH_CHECK(size == sizeof(state_) || size == sizeof(state_[0]), "RNG state is wrong size");
    state_ = {};
    std::memcpy(state_.data(), bytes.data(), size);
  }

 private:
  [[nodiscard]] VirtualGenerator* clone_impl() const override {
    auto* copy = new VirtualGenerator;
    copy->state_ = state_;
    return copy;
  }

  std::array<std::uint64_t, 2> state_{c10::default_rng_seed_val, 0};  // the seed and the offset
};

at::Generator chosen_generator(const std::optional<at::Generator>& generator) {
  const at::Generator& chosen = generator && generator->defined() ? *generator : default_gpu_generator();
  TORCH_CHECK(chosen.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              chosen.device().type(), "'");
  return chosen;
}

// As calc_execution_policy() in ATen/native/cuda/DistributionTemplates.h: a grid that fills the GPU once, whose threads
// each draw until the tensor is full. Kernels that have other grids, such as dropout's, may differ from it.
std::uint64_t offset_for(const at::Tensor& drawn, const GpuIdentity& gpu) {
  constexpr std::uint64_t block = 256;
  const Capability chip = gpu.capability;
  const bool is_compute_chip = chip.major < 12 && (chip.minor == 0 || chip.major < 7 || chip.major == 10);
  const std::uint64_t threads_per_sm = is_compute_chip ? 2048 : chip.major == 7 ? 1024 : 1536;
  const auto elements = static_cast<std::uint64_t>(drawn.numel());
  const std::uint64_t threads = std::min(gpu.sm_count * threads_per_sm, (elements + block - 1) / block * block);
  const std::uint64_t per_draw = drawn.scalar_type() == c10::kDouble ? numbers_per_draw / 2 : numbers_per_draw;
  return (((elements - 1) / (threads * per_draw)) + 1) * numbers_per_draw;
}

}  // namespace

at::Generator new_gpu_generator() { return at::make_generator<VirtualGenerator>(); }

at::Generator& default_gpu_generator() {
  static auto* generator = new at::Generator(new_gpu_generator());
  return *generator;
}

at::Generator host_generator_for(const std::optional<at::Generator>& generator) {
  constexpr std::uint64_t odd = 0x9E3779B97F4A7C15;
  const at::Generator chosen = chosen_generator(generator);
  return at::detail::createCPUGenerator(chosen.current_seed() + (chosen.get_offset() / numbers_per_draw * odd));
}

void advance_generator(const Call& call, const Values& results) {
  if (!call.op.hasTag(at::Tag::nondeterministic_seeded) || results.empty() || !results[0].isTensor()) return;
  if (results[0].toTensor().numel() == 0 || (call.has("dropout_p") && call["dropout_p"].toDouble() == 0)) return;
  at::Generator generator =
      chosen_generator(call.has("generator") ? call["generator"].toOptional<at::Generator>() : std::nullopt);
  generator.set_offset(generator.get_offset() + offset_for(results[0].toTensor(), SessionLock()->recorder.facts.gpu));
}

}  // namespace steptime::vgpu
