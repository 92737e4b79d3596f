#include "estimator/runner/replay.h"

#include <ATen/Context.h>
#include <ATen/ScalarOps.h>
#include <ATen/ops/_cudnn_init_dropout_state.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/randperm.h>

#include <algorithm>
#include <map>

#include "steptime/error.h"
#include "tracer/format/overloaded.h"
#include "tracer/virtual_gpu/call.h"

namespace steptime::real {
namespace {

at::Tensor storage_of(const at::Tensor& tensor) {
  return tensor.as_strided({static_cast<std::int64_t>(tensor.storage().nbytes() / tensor.itemsize())}, {1});
}

// Drawing billions of numbers would take longer than the timing, so a block of prime length is drawn and repeated.
void fill_at_random(const at::Tensor& tensor, const InputValues& values) {
  constexpr std::int64_t longest_block = 262'139;
  const at::Tensor flat = storage_of(tensor);
  const std::int64_t length = std::min(flat.numel(), longest_block);
  const bool whole = values.pattern == Pattern::integers;
  at::Tensor block = at::empty({length}, at::TensorOptions(tensor.device()).dtype(whole ? c10::kLong : c10::kFloat));
  if (whole) {
    block.random_(static_cast<std::int64_t>(values.low), static_cast<std::int64_t>(values.high));
  } else {
    block.uniform_(values.low, values.high);
  }
  const std::int64_t repeats = flat.numel() / length;
  block = block.to(tensor.scalar_type());
  flat.narrow(0, 0, repeats * length).view({repeats, length}).copy_(block);
  flat.narrow(0, repeats * length, flat.numel() % length).copy_(block.narrow(0, 0, flat.numel() % length));
}

// For patterns that follow the order of the elements, whatever their layout.
at::Tensor ordered_values(std::int64_t count, const InputValues& values, c10::Device device) {
  const auto options = at::TensorOptions(device).dtype(c10::kLong);
  const auto high = static_cast<std::int64_t>(values.high);
  if (values.pattern == Pattern::some_true) return at::randperm(count, options).lt(high);
  const at::Tensor places = at::arange(count, options);
  const auto share = [&](const at::Tensor& place, std::int64_t of) {
    return place.mul(high).div(std::max<std::int64_t>(of, 1), "floor");
  };
  switch (values.pattern) {
    case Pattern::starts: return share(places.remainder(values.period), values.period);
    case Pattern::ends: return share(places.add(1), count);
    case Pattern::boundaries: return share(places, count - 1);
    default: return share(places.add(1), count).sub(share(places, count));
  }
}

void fill(const at::Tensor& tensor, const InputValues& values) {
  if (tensor.numel() == 0) return;
  if (tensor.scalar_type() == c10::kFloat4_e2m1fn_x2) {
    fill_at_random(storage_of(tensor).view(c10::kByte), {.pattern = Pattern::integers, .low = 0, .high = 256});
  } else if (values.pattern == Pattern::constant) {
    storage_of(tensor).fill_(values.low);
  } else if (values.pattern == Pattern::reals || values.pattern == Pattern::integers) {
    fill_at_random(tensor, values);
  } else {
    at::Tensor target = tensor;  // a broadcast dimension holds one value
    at::Tensor source = ordered_values(tensor.numel(), values, tensor.device()).view(tensor.sizes());
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (tensor.stride(dim) != 0) continue;
      target = target.narrow(dim, 0, 1);
      source = source.narrow(dim, 0, 1);
    }
    target.copy_(source);
  }
}

at::Tensor unfilled_tensor(const TensorMeta& meta, c10::Device device) {
  const auto options = at::TensorOptions(meta.place == Place::gpu ? device : c10::Device(c10::kCPU))
                           .dtype(vgpu::scalar_type_of(meta.dtype))
                           .pinned_memory(meta.place == Place::pinned_host && device.is_cuda());
  return at::empty_strided(meta.sizes, meta.strides, options);
}

c10::OperatorHandle handle_of(const std::string& name, const std::string& overload) {
  const auto handle = c10::Dispatcher::singleton().findSchema({name, overload});
  if (!handle) throw InputError("PyTorch does not know it without the script that defines it");
  return *handle;
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

bool is_written(const c10::Argument& formal) {
  return formal.alias_info() != nullptr && formal.alias_info()->isWrite();
}

// Some backward operators take their forward's private state, which random bytes cannot stand for.
struct ForwardState {
  const char* forward;
  std::vector<std::pair<const char*, std::size_t>> results;  // the argument that each of these results becomes
};

const ForwardState* forward_state_of(const std::string& name) {
  static const ForwardState flash{
      "aten::_scaled_dot_product_flash_attention",
      {{"logsumexp", 1}, {"cum_seq_q", 2}, {"cum_seq_k", 3}, {"philox_seed", 6}, {"philox_offset", 7}}};
  static const std::map<std::string, ForwardState> states{
      {"aten::_scaled_dot_product_flash_attention_backward", flash},
      {"aten::_scaled_dot_product_cudnn_attention_backward",
       {"aten::_scaled_dot_product_cudnn_attention", flash.results}},
      {"aten::_scaled_dot_product_efficient_attention_backward",
       {"aten::_scaled_dot_product_efficient_attention", {{"logsumexp", 1}, {"philox_seed", 2}, {"philox_offset", 3}}}},
      {"aten::cudnn_batch_norm_backward", {"aten::cudnn_batch_norm", {{"reserveSpace", 3}}}},
      // Without its flat buffer, each call would pack the weights again.
      {"aten::_cudnn_rnn", {"aten::_cudnn_rnn", {{"weight_buf", 4}}}},
      {"aten::_cudnn_rnn_backward", {"aten::_cudnn_rnn", {{"output", 0}, {"reserve", 3}, {"weight_buf", 4}}}}};
  const auto found = states.find(name);
  return found == states.end() ? nullptr : &found->second;
}

}  // namespace

at::Tensor build_tensor(const TensorMeta& meta, const InputValues& values, c10::Device device) {
  at::Tensor tensor = unfilled_tensor(meta, device);
  fill(tensor, values);
  return tensor;
}

void apply_flags(const Flags& flags) {
  at::Context& context = at::globalContext();
  context.setAllowTF32CuBLAS(flags.matmul_tf32);
  context.setAllowFP16AccumulationCuBLAS(flags.matmul_fp16_accumulation);
  context.setUserEnabledCuDNN(flags.cudnn_enabled);
  context.setAllowTF32CuDNN(flags.cudnn_tf32);
  context.setBenchmarkCuDNN(flags.cudnn_benchmark);
  // A trace does not say which of two switches was set, and scripts nearly always set cuDNN's alone.
  context.setDeterministicCuDNN(flags.deterministic);
}

Replay::Replay(const Operator& op, c10::Device device)
    : op_(op), device_(device), handle_(handle_of(op.name, op.overload)) {
  std::size_t next_output = 0;
  for (const c10::Argument& formal : handle_.schema().arguments())
    arguments_.push_back(build_argument(formal, next_output));
  handle_.schema().checkAndNormalizeInputs<c10::Type>(arguments_);
  if (!handle_.hasComputedKernelForDispatchKey(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU) ||
      (device.is_cpu() && op.is(Trait::cudnn))) {
    throw InputError(device.is_cuda() ? "it has no CUDA kernel" : "it is CUDA-only; its inputs fit its schema");
  }
  take_state_from_forward();
}

c10::IValue Replay::build_argument(const c10::Argument& formal, std::size_t& next_output) {
  const c10::TypePtr type = without_optional(formal.type());
  if (type->kind() == c10::TypeKind::DeviceObjType) return device_;
  if (formal.is_out()) {
    if (type->kind() == c10::TypeKind::TensorType) return unfilled_tensor(op_.output(next_output++), device_);
    c10::List<at::Tensor> rest;
    while (next_output < op_.outputs.size()) rest.push_back(unfilled_tensor(op_.output(next_output++), device_));
    return rest;
  }
  const auto recorded = std::ranges::find(op_.arguments, formal.name(), &Argument::name);
  if (recorded == op_.arguments.end()) {
    if (const auto& usual = formal.default_value()) return *usual;
    return build_item(formal, formal.type(), {}, 0);
  }
  if (is_written(formal)) next_output += op_.tensors(formal.name()).size();
  if (!recorded->is_list) return build_item(formal, formal.type(), recorded->items.at(0), 0);
  const auto list_type = type->cast<c10::ListType>();
  if (!list_type) throw InputError("its argument '" + formal.name() + "' is no list in this version of torch");
  c10::impl::GenericList list(list_type->getElementType());
  for (const Item& item : recorded->items) {
    list.push_back(build_item(formal, list_type->getElementType(), item, list.size()));
    if (!list.get(list.size() - 1).type()->isSubtypeOf(*list_type->getElementType()))
      throw InputError("its list '" + formal.name() + "' holds an item of the wrong type");
  }
  return list;
}

c10::IValue Replay::build_item(const c10::Argument& formal, c10::TypePtr type, const Item& item, std::size_t position) {
  const bool is_required_tensor = type->kind() == c10::TypeKind::TensorType;
  type = without_optional(type);
  const auto number = [&](auto value) -> c10::IValue {
    switch (type->kind()) {
      case c10::TypeKind::TensorType: return at::native::wrapped_scalar_tensor(value);
      case c10::TypeKind::FloatType: return static_cast<double>(value);
      case c10::TypeKind::NumberType: return +value;  // a schema's check takes no bool for a Scalar, so it is promoted
      default: return value;
    }
  };
  const auto tensor = [&](const TensorMeta& meta) -> c10::IValue {
    const InputValues values = input_values(op_, formal.name(), position, meta);
    const at::Tensor built = build_tensor(meta, values, device_);
    if (is_written(formal)) changed_.emplace_back(built, values);
    if (meta.dtype <= DType::int64 && position < 4)
      inputs_ += (inputs_.empty() ? "" : "; ") + formal.name() + ": " + values.text();
    return built;
  };
  return std::visit(
      Overloaded{[&](std::monostate) { return is_required_tensor ? at::Tensor() : c10::IValue(); },
                 [](const std::string& text) { return c10::IValue(text); }, tensor,
                 [&](bool value) { return number(value); }, [&](std::int64_t value) { return number(value); },
                 [&](double value) { return number(value); }},
      item);
}

void Replay::take_state_from_forward() {
  const ForwardState* state = forward_state_of(op_.name);
  if (state == nullptr) return;
  const auto own = [&](std::string_view name) {
    const auto index = handle_.schema().argumentIndexWithName(name);
    return index ? &arguments_[*index] : nullptr;
  };
  if (c10::IValue* dropout_state = own("dropout_state"); dropout_state != nullptr && op_.number("dropout") > 0) {
    *dropout_state =
        at::_cudnn_init_dropout_state(op_.number("dropout"), true, 1, at::TensorOptions(device_).dtype(c10::kByte));
  }
  // What the forward takes and the backward does not.
  const std::map<std::string, c10::IValue> supplied{{"compute_log_sumexp", true},
                                                    {"training", true},
                                                    {"exponential_average_factor", 0.1},
                                                    {"bias", own("weight") != nullptr ? *own("weight") : c10::IValue()},
                                                    {"weight_buf", c10::IValue()}};
  const c10::OperatorHandle forward = handle_of(state->forward, "");
  std::vector<c10::IValue> stack;
  for (const c10::Argument& formal : forward.schema().arguments()) {
    const auto given = supplied.find(formal.name());
    const c10::IValue* value = given != supplied.end() ? &given->second : own(formal.name());
    const bool undefined = value != nullptr && value->isTensor() && !value->toTensor().defined();
    stack.push_back(value != nullptr && !undefined ? *value : formal.default_value().value_or(c10::IValue()));
  }
  forward.callBoxed(stack);
  for (const auto& [name, result] : state->results) {
    if (c10::IValue* argument = own(name)) *argument = stack.at(result);
  }
}

std::vector<c10::IValue> Replay::run() const {
  std::vector<c10::IValue> stack = arguments_;
  handle_.callBoxed(stack);
  return stack;
}

void Replay::check_results() const {
  const std::vector<c10::IValue> results = run();
  if (results.empty() || !results[0].isTensor() || !results[0].toTensor().defined()) return;
  const at::Tensor& result = results[0].toTensor();
  const auto matches = [&](const TensorMeta& meta) {
    return result.sizes() == c10::IntArrayRef(meta.sizes) && result.scalar_type() == vgpu::scalar_type_of(meta.dtype);
  };
  TORCH_CHECK(std::ranges::any_of(op_.outputs, matches), "its result, ", result.scalar_type(), result.sizes(),
              ", is not the recorded one");
}

void Replay::restore() const {
  for (const auto& [tensor, values] : changed_) fill(tensor, values);
}

}  // namespace steptime::real
