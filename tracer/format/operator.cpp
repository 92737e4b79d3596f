#include "steptime/operator.h"

#include <algorithm>
#include <array>

#include "steptime/error.h"

namespace steptime {
namespace {

struct DTypeRow {
  std::string_view name;
  int bytes;
};

// In the order of the enumeration.
constexpr auto dtype_rows = std::to_array<DTypeRow>({
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"float4_x2", 1},
    {"float8_e4m3", 1},
    {"float8_e5m2", 1},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex32", 4},
    {"complex64", 8},
    {"complex128", 16},
});

[[noreturn]] void lacks(const Operator& op, std::string_view kind, std::string_view argument) {
  throw InputError(op.name + " has no " + std::string(kind) + " argument '" + std::string(argument) + "'");
}

template <class T>
const T* single(const Operator& op, std::string_view name) {
  const Argument* argument = op.find(name);
  return argument != nullptr && argument->items.size() == 1 ? std::get_if<T>(argument->items.data()) : nullptr;
}

void append_tensors(const Argument& argument, std::vector<const TensorMeta*>& found) {
  for (const Item& item : argument.items) {
    if (const auto* tensor = std::get_if<TensorMeta>(&item)) found.push_back(tensor);
  }
}

}  // namespace

int element_bytes(DType dtype) { return dtype_rows.at(static_cast<std::size_t>(dtype)).bytes; }

std::string_view name_of(DType dtype) { return dtype_rows.at(static_cast<std::size_t>(dtype)).name; }

std::int64_t TensorMeta::size(std::int64_t index) const {
  if (index < -dim() || index >= dim()) {
    throw InputError("a tensor of " + std::to_string(dim()) + " dimensions has no dimension " + std::to_string(index));
  }
  return sizes[index < 0 ? index + dim() : index];
}

double TensorMeta::numel() const {
  double count = 1;
  for (const std::int64_t extent : sizes) count *= static_cast<double>(extent);
  return count;
}

double TensorMeta::bytes() const {
  double count = 1;
  double span = 1;  // overlapping windows (unfold) cover less memory than they have elements
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 0) return 0;
    if (strides.at(d) != 0) count *= static_cast<double>(sizes[d]);
    span += static_cast<double>(sizes[d] - 1) * static_cast<double>(strides[d]);
  }
  return std::min(count, span) * element_bytes(dtype);
}

const Argument* Operator::find(std::string_view argument) const {
  const auto found = std::ranges::find(arguments, argument, &Argument::name);
  if (found == arguments.end()) return nullptr;
  const bool none = !found->is_list && std::holds_alternative<std::monostate>(found->items.at(0));
  return none ? nullptr : &*found;
}

const TensorMeta* Operator::optional_tensor(std::string_view argument) const {
  return single<TensorMeta>(*this, argument);
}

const TensorMeta& Operator::tensor(std::string_view argument) const {
  if (const TensorMeta* found = optional_tensor(argument)) return *found;
  lacks(*this, "tensor", argument);
}

std::int64_t Operator::integer(std::string_view argument) const {
  if (const auto* value = single<std::int64_t>(*this, argument)) return *value;
  lacks(*this, "integer", argument);
}

double Operator::number(std::string_view argument) const {
  if (const auto* value = single<double>(*this, argument)) return *value;
  if (const auto* value = single<std::int64_t>(*this, argument)) return static_cast<double>(*value);
  lacks(*this, "number", argument);
}

bool Operator::flag(std::string_view argument) const {
  if (const auto* value = single<bool>(*this, argument)) return *value;
  lacks(*this, "boolean", argument);
}

std::vector<std::int64_t> Operator::integers(std::string_view argument) const {
  const Argument* list = find(argument);
  if (list == nullptr) lacks(*this, "integer list", argument);
  std::vector<std::int64_t> values;
  for (const Item& item : list->items) {
    if (const auto* value = std::get_if<std::int64_t>(&item)) {
      values.push_back(*value);
    } else if (const auto* truth = std::get_if<bool>(&item)) {
      values.push_back(*truth ? 1 : 0);
    } else {
      lacks(*this, "integer list", argument);
    }
  }
  return values;
}

const TensorMeta& Operator::output(std::size_t index) const {
  if (index >= outputs.size()) throw InputError(name + " has no output " + std::to_string(index));
  return outputs[index];
}

std::vector<const TensorMeta*> Operator::tensors(std::string_view argument) const {
  std::vector<const TensorMeta*> found;
  if (const Argument* list = find(argument)) append_tensors(*list, found);
  return found;
}

std::vector<const TensorMeta*> Operator::inputs() const {
  std::vector<const TensorMeta*> found;
  for (const Argument& argument : arguments) append_tensors(argument, found);
  return found;
}

}  // namespace steptime
