#include "tracer/virtual_gpu/values.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/arange.h>

#include "tracer/virtual_gpu/attention.h"
#include "tracer/virtual_gpu/host_weights.h"
#include "tracer/virtual_gpu/layouts.h"
#include "tracer/virtual_gpu/session.h"

namespace steptime::vgpu {
namespace {

constexpr const char* plausible_number = "a number that depends on weights or data is taken as 1 (or false)";
constexpr const char* check_passes = "any() of unknown data is taken as false, and all() as true";
constexpr const char* even_choice = "choices among unknown scores (top-k, argmax, sampling) are spread evenly";

// Integers are masks and indices, which decide control flow. Expert routing builds far larger tables from its
// choices.
bool is_small(const at::Tensor& tensor, const char* guess) {
  constexpr std::size_t kibibyte = 1024;
  const bool integral = c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
  // No one reads the causal mask that unfused attention builds in every layer.
  const std::size_t usual = integral && !in_math_attention() ? 4 * kibibyte * kibibyte : 128 * kibibyte;
  const std::size_t routing = (integral ? 128 : 16) * kibibyte * kibibyte;
  return tensor.storage().nbytes() <= (guess == even_choice ? routing : usual);
}

bool is_one_number(const at::Tensor& tensor) { return tensor.storage().nbytes() == tensor.itemsize(); }

bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

bool ignores_old_contents(const Call& call, std::size_t argument) {
  return call.schema().arguments()[argument].is_out() || (argument == 0 && call.is(Trait::overwrites));
}

bool fills_with_zeros(const Call& call) {
  if (call.name() == "aten::zero_") return true;
  return call.name() == "aten::fill_" && call.arguments[1].isScalar() && !call.arguments[1].toScalar().toBool();
}

void set_contents(const at::Tensor& tensor, Contents contents, const char* guess = nullptr) {
  Block* block = block_of(tensor);
  if (block == nullptr) return;
  block->contents = contents;
  block->guess = guess;
  if (contents == Contents::zeros || contents == Contents::unknown) block->values = {};
}

void set_computed(const at::Tensor& tensor, const char* guess) {
  set_contents(tensor, guess != nullptr ? Contents::guessed : Contents::exact, guess);
}

// A host tensor over the block's values, which start as zeros.
at::Tensor view_of_block(const at::Tensor& tensor) {
  Block* block = block_of(tensor);
  if (block == nullptr) return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  if (!block->values) {
    block->values = c10::Storage(c10::Storage::use_byte_size_t{}, block->bytes, c10::GetAllocator(c10::kCPU));
    std::memset(block->values.mutable_data(), 0, block->bytes);
  }
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(block->values), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// Zero is a valid index; one is a finite loss and a count that can be divided by.
int plausible_value(const at::Tensor& tensor) {
  return tensor.is_floating_point() || (tensor.numel() == 1 && tensor.scalar_type() != c10::kBool) ? 1 : 0;
}

template <class Visit>
void for_each_written(const Call& call, const Values& results, const Visit& visit) {
  for (std::size_t i = 0; i < call.arguments.size(); ++i) {
    if (call.writes(i)) for_each_tensor(call.arguments[i], visit);
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (call.schema().returns()[i].alias_info() == nullptr) for_each_tensor(results[i], visit);
  }
}

bool compute_on_host(const Call& call, const Values& results, const char* guess) {
  if (!call.is(Trait::aten) || !call.op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) return false;
  std::int64_t elements = 0;
  for_each_tensor(call.arguments, [&](const at::Tensor& tensor) { elements += tensor.numel(); });
  SessionLock()->recorder.count_effort(elements / computed_elements_per_effort);
  try {
    Values arguments;
    Values computed;
    if (call.name() == "aten::histc") {  // routers count integers with it, which only CUDA's kernel takes
      computed = run_on(c10::kCPU, call, [](const at::Tensor& t) { return host_view(t).to(c10::kDouble); }, arguments);
      store_values(results[0].toTensor(), computed[0].toTensor(), guess);
      return true;
    }
    computed = run_on(c10::kCPU, call, host_view, arguments);
    for_each_written(call, results, [&](const at::Tensor& tensor) { set_computed(tensor, guess); });
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (call.schema().returns()[i].alias_info() != nullptr) continue;
      std::vector<at::Tensor> hosts;
      for_each_tensor(computed[i], [&](const at::Tensor& host) { hosts.push_back(host); });
      std::size_t next = 0;
      for_each_tensor(results[i], [&](const at::Tensor& tensor) {
        const at::Tensor& host = hosts.at(next++);
        host.sizes() == tensor.sizes() ? store_values(tensor, host, guess) : forget_values(tensor);
      });
    }
    return true;
  } catch (const std::exception&) {
    return false;  // the CPU lacks some kernels and dtypes, and guessed inputs may be invalid
  }
}

// Row r picks k consecutive candidates from r * k on, starting clear of the ids that vocabularies give to
// end-of-sequence tokens.
void spread_choices(const Call& call, const at::Tensor& indices) {
  const at::Tensor scores = call.tensor("self");
  if (indices.scalar_type() != c10::kLong || indices.numel() == 0 || scores.dim() == 0 ||
      !is_small(indices, even_choice))
    return;
  const bool has_dim = call.has("dim");
  const bool flat = has_dim && !call["dim"].isInt();
  const std::int64_t dim = has_dim && !flat ? call["dim"].toInt() : -1;
  const std::int64_t candidates = flat ? scores.numel() : scores.size(dim);
  const PlainDispatch plain;
  const at::Tensor host = view_of_block(indices);
  const at::Tensor rows = !flat && indices.dim() == scores.dim() ? host.movedim(dim, -1) : host;
  rows.copy_(
      at::arange(indices.numel(), host.options()).add_(candidates / 3).remainder_(candidates).view(rows.sizes()));
  set_computed(indices, even_choice);
}

// Gates scattered to the chosen experts are unknown, but what matters is where they are not zero.
bool scatter_gates(const Call& call, const Values& results) {
  if ((call.name() != "aten::scatter" && call.name() != "aten::scatter_") || call.schema().overload_name() != "src")
    return false;
  Knowledge placed;
  placed.include(call.tensor("self"));
  placed.include(call.tensor("index"));
  const at::Tensor& gates = results[0].toTensor();
  if (!placed.available || placed.guess != even_choice || !gates.is_floating_point() || !is_small(gates, even_choice))
    return false;
  const PlainDispatch plain;
  store_values(
      gates,
      host_view(call.tensor("self"))
          .scatter(call["dim"].toInt(), host_view(call.tensor("index")).remainder(gates.size(call["dim"].toInt())), 1),
      even_choice);
  return true;
}

void guess_results(const Call& call, const Values& results) {
  const std::string& name = call.name();
  for (std::size_t i = 0; i < results.size(); ++i) {
    // Factorisations report their failures here, and are taken to succeed.
    if (call.schema().returns()[i].name() == "info") set_contents(results[i].toTensor(), Contents::zeros);
  }
  if (call.is(Trait::chooses) || ((name == "aten::max" || name == "aten::min") && results.size() == 2)) {
    spread_choices(call, results.back().toTensor());
  } else if ((name == "aten::any" || name == "aten::all") && is_small(results[0].toTensor(), nullptr)) {
    const PlainDispatch plain;
    view_of_block(results[0].toTensor()).fill_(name == "aten::all");
    set_computed(results[0].toTensor(), check_passes);
  }
}

}  // namespace

void Knowledge::include(const at::Tensor& tensor) {
  if (!tensor.is_cuda() || tensor.numel() == 0) return;
  const Block* block = block_of(tensor);
  if (block == nullptr || (block->contents == Contents::unknown && !is_one_number(tensor))) {
    available = false;
  } else if (block->contents == Contents::zeros) {
    available = available && is_small(tensor, even_choice);
  } else if (guess == nullptr || block->guess == even_choice) {
    guess = block->contents == Contents::unknown ? plausible_number : block->guess;
  }
}

bool has_exact_values(const at::Tensor& tensor) {
  Knowledge knowledge;
  knowledge.include(tensor);
  return knowledge.available && knowledge.guess == nullptr;
}

Knowledge knowledge_of_inputs(const Call& call) {
  Knowledge knowledge;
  for (std::size_t i = 0; i < call.arguments.size() && knowledge.available; ++i) {
    const bool ignored = call.writes(i) && ignores_old_contents(call, i);
    for_each_tensor(call.arguments[i], [&](const at::Tensor& tensor) {
      if (!ignored || !covers_storage(tensor)) knowledge.include(tensor);
    });
  }
  return knowledge;
}

at::Tensor host_view(const at::Tensor& tensor) {
  at::Tensor view = view_of_block(tensor);
  const Block* block = block_of(tensor);
  if (block != nullptr && block->contents == Contents::unknown && is_one_number(tensor)) {
    const PlainDispatch plain;
    view.as_strided({}, {}, 0).fill_(plausible_value(view.as_strided({}, {}, 0)));
    set_computed(tensor, plausible_number);
  }
  return view;
}

void update_values(const Call& call, const Values& results) {
  if (fills_with_zeros(call) && covers_storage(call.arguments[0].toTensor()))
    return set_contents(call.arguments[0].toTensor(), Contents::zeros);
  const Knowledge inputs = knowledge_of_inputs(call);
  bool computable = inputs.available;
  if (computable) {
    for_each_written(call, results,
                     [&](const at::Tensor& tensor) { computable = computable && is_small(tensor, inputs.guess); });
  }
  if (computable && compute_on_host(call, results, inputs.guess)) return;
  if (!inputs.available && scatter_gates(call, results)) return;
  for_each_written(call, results, forget_values);
  guess_results(call, results);
}

void store_values(const at::Tensor& tensor, const at::Tensor& host, const char* guess) {
  Knowledge kept{.guess = guess};
  if (!covers_storage(tensor)) kept.include(tensor);
  if (!kept.available || !is_small(tensor, guess)) return forget_values(tensor);
  const PlainDispatch plain;
  view_of_block(tensor).copy_(host);
  set_computed(tensor, kept.guess);
}

void forget_values(const at::Tensor& tensor) { set_contents(tensor, Contents::unknown); }

void read_values(const at::Tensor& tensor, const at::Tensor& host) {
  Knowledge knowledge;
  knowledge.include(tensor);
  const Block* block = block_of(tensor);
  const PlainDispatch plain;
  if (knowledge.available) {
    host.copy_(host_view(tensor));
    if (knowledge.guess == nullptr) return;
  } else if (block != nullptr && block->contents == Contents::zeros) {
    return zero_without_touching(host);
  }
  const std::string location = source_location();
  if (const auto value = override_at(location)) {
    host.fill_(*value);
    assume("value", c10::str("The value read here is taken as ", *value, ", as you asked."), location);
  } else if (knowledge.available) {
    const std::string value = host.numel() == 1 && !host.is_complex() && host.scalar_type() == c10::kBool
                                  ? (host.item<bool>() ? " (true)" : " (false)")
                                  : "";
    assume("value", c10::str("The value read here", value, " is assumed: ", knowledge.guess, "."), location);
  } else {
    const bool large = host.nbytes() > (std::size_t{1} << 20U);
    const int value = large ? 0 : plausible_value(tensor);
    value == 0 ? leave_unfilled(host) : void(host.fill_(value));
    assume("value", c10::str("The values read here depend on weights or data, and are taken as ", value, "."),
           location);
  }
}

}  // namespace steptime::vgpu
