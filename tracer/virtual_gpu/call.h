// A boxed operator call, and its record.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "steptime/operator.h"

namespace steptime::vgpu {

using Values = std::vector<c10::IValue>;

// The dispatch key at which every call is seen first. LibTorch keeps it free of kernels.
constexpr c10::DispatchKey interceptor_key = c10::DispatchKey::TESTING_ONLY_GenericMode;

struct Call {
  const c10::OperatorHandle& op;
  std::span<c10::IValue> arguments;

  [[nodiscard]] const c10::FunctionSchema& schema() const { return op.schema(); }
  [[nodiscard]] const std::string& name() const { return schema().name(); }
  [[nodiscard]] bool is(Trait trait) const { return has_trait(name(), trait); }
  [[nodiscard]] bool has(std::string_view argument) const;
  [[nodiscard]] c10::IValue& operator[](std::string_view argument) const;
  [[nodiscard]] at::Tensor tensor(std::string_view argument) const;  // undefined for None
  [[nodiscard]] bool writes(std::size_t argument) const;
};

// Visits each defined tensor in a value, through lists.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {  // NOLINT(misc-no-recursion)
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) for_each_tensor(element, visit);
  }
}

template <class Visit>
void for_each_tensor(std::span<const c10::IValue> values, const Visit& visit) {
  for (const c10::IValue& value : values) for_each_tensor(value, visit);
}

// The value with each defined tensor replaced.
template <class Replace>
c10::IValue map_tensors(const c10::IValue& value, const Replace& replace) {  // NOLINT(misc-no-recursion)
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(replace(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  list.reserve(value.toListRef().size());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, replace));
  return list;
}

// Calls made in this scope go straight to their backend's kernel, unseen by autograd and by the user's modes.
class PlainDispatch {
 public:
  PlainDispatch();
  PlainDispatch(const PlainDispatch&) = delete;
  PlainDispatch& operator=(const PlainDispatch&) = delete;
  ~PlainDispatch();

 private:
  c10::impl::ExcludeDispatchKeyGuard excluded_;
  int torch_function_state_;
};

// Equal signatures mean equal calls. Real numbers are kept apart, since they seldom decide a layout and often
// change.
struct Signature {
  std::string layouts;
  std::string reals;

  Signature() = default;
  explicit Signature(const Call& call);
};

[[nodiscard]] TensorMeta meta_of(const at::Tensor& tensor);
[[nodiscard]] c10::ScalarType scalar_type_of(DType dtype);
[[nodiscard]] bool returns_a_view(const c10::FunctionSchema& schema);
[[nodiscard]] Operator describe(const Call& call, std::span<const c10::IValue> results = {}, const Flags& flags = {});

// Logs the call as a launch. `results` are what it returns. `findings` are lists of integers that its tensors' values
// gave, and follow its own arguments.
void record_launch(const Call& call, const Signature& signature, std::span<const c10::IValue> results,
                   Place runs_on = Place::gpu, std::span<const Argument> findings = {});

// The same for work that is known by its tensors, such as a Triton kernel, and perhaps by some numbers.
void record_foreign_launch(const std::string& name, const std::vector<at::Tensor>& inputs,
                           const std::vector<at::Tensor>& outputs,
                           const std::optional<DeclaredWork>& declared = std::nullopt,
                           std::vector<Argument> numbers = {});

}  // namespace steptime::vgpu
