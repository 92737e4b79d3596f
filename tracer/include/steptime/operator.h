// One operator call as plain values: what the tracer records and every estimator reads.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "steptime/operator_traits.h"

namespace steptime {

// Types with no entry of their own (unsigned, quantised, packed) count as the integer of their width.
// Where PyTorch/XLA runs the operators that it has gathered. It has no work of its own.
constexpr std::string_view graph_cut = "xla::execute";

enum class DType : std::uint8_t {
  boolean,
  uint8,
  int8,
  int16,
  int32,
  int64,
  float4_x2,  // two values to an element
  float8_e4m3,
  float8_e5m2,
  float16,
  bfloat16,
  float32,
  float64,
  complex32,
  complex64,
  complex128,
};

[[nodiscard]] constexpr bool is_half(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }
[[nodiscard]] int element_bytes(DType dtype);
[[nodiscard]] std::string_view name_of(DType dtype);

enum class Place : std::uint8_t { gpu, host, pinned_host };

struct TensorMeta {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;  // in elements
  DType dtype = DType::float32;
  Place place = Place::gpu;

  [[nodiscard]] int dim() const { return static_cast<int>(sizes.size()); }
  // A negative index counts from the end. Throws InputError when out of range.
  [[nodiscard]] std::int64_t size(std::int64_t index) const;
  // Counts are doubles, as they feed products that can pass 2^63. They are exact below 2^53.
  [[nodiscard]] double numel() const;
  // Bytes of distinct elements: a broadcast dimension (stride 0) counts once.
  [[nodiscard]] double bytes() const;

  auto operator<=>(const TensorMeta&) const = default;
};

// None and undefined tensors are std::monostate; dtypes, layouts and memory formats are torch's integers.
using Item = std::variant<std::monostate, bool, std::int64_t, double, std::string, TensorMeta>;

struct Argument {
  std::string name;         // as in the operator's schema
  std::vector<Item> items;  // exactly one, unless the argument is a list
  bool is_list = false;

  bool operator==(const Argument&) const = default;
};

// The global switches that choose kernels, as they stood at the call.
struct Flags {
  bool matmul_tf32 = false;
  bool matmul_fp16_accumulation = false;
  bool cudnn_enabled = true;
  bool cudnn_tf32 = true;
  bool cudnn_benchmark = false;
  bool deterministic = false;

  bool operator==(const Flags&) const = default;
};

// A cost that the user gave for an operator of their own.
struct DeclaredWork {
  double flops = 0;
  double bytes = 0;
  bool is_matmul = false;

  bool operator==(const DeclaredWork&) const = default;
};

// Stands in place of "aten::" in the name of an operator that the host runs on its own tensors.
constexpr std::string_view host_prefix = "host::";

struct Operator {
  std::string name;      // "aten::add_"
  std::string overload;  // "Tensor"
  // In schema order, without out= arguments. A Python number passed for a tensor is a number here.
  std::vector<Argument> arguments;
  // Every tensor written: the arguments changed in place (out= too), then the defined new results.
  std::vector<TensorMeta> outputs;
  Flags flags;
  std::optional<DeclaredWork> declared;

  // The accessors throw InputError, naming the operator, when the argument is absent or of another kind.
  [[nodiscard]] const TensorMeta& tensor(std::string_view argument) const;
  [[nodiscard]] std::int64_t integer(std::string_view argument) const;
  [[nodiscard]] double number(std::string_view argument) const;
  [[nodiscard]] bool flag(std::string_view argument) const;
  [[nodiscard]] std::vector<std::int64_t> integers(std::string_view argument) const;  // booleans give 0 or 1
  [[nodiscard]] const TensorMeta& output(std::size_t index = 0) const;

  // These give null, or nothing, for an argument that is absent or None.
  [[nodiscard]] const Argument* find(std::string_view argument) const;
  [[nodiscard]] const TensorMeta* optional_tensor(std::string_view argument) const;
  [[nodiscard]] std::vector<const TensorMeta*> tensors(std::string_view argument) const;
  [[nodiscard]] bool is_set(std::string_view argument) const { return find(argument) != nullptr && flag(argument); }
  [[nodiscard]] double number_or(std::string_view argument, double otherwise) const {
    return find(argument) != nullptr ? number(argument) : otherwise;
  }

  // Every tensor among the arguments, lists included.
  [[nodiscard]] std::vector<const TensorMeta*> inputs() const;

  [[nodiscard]] bool is(Trait trait) const { return has_trait(name, trait); }
  [[nodiscard]] bool runs_on_host() const { return name.starts_with(host_prefix); }

  bool operator==(const Operator&) const = default;
};

}  // namespace steptime
