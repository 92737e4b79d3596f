#include "estimator/measure/operator_key.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "estimator/report/text_layout.h"
#include "tracer/format/overloaded.h"

namespace steptime {
namespace {

std::string layout_text(const TensorMeta& tensor) {
  return fmt::format("{}[{}/{}]@{}", name_of(tensor.dtype), fmt::join(tensor.sizes, ","),
                     fmt::join(tensor.strides, ","), static_cast<int>(tensor.place));
}

std::string item_text(const Item& item) {
  return std::visit(Overloaded{[](std::monostate) { return std::string("None"); },
                               [](const TensorMeta& tensor) { return layout_text(tensor); },
                               [](double value) { return fmt::format("{:.17e}", value); },
                               [](const auto& value) { return fmt::format("{}", value); }},
                    item);
}

bool works_on_lists(const Operator& op) {
  const bool by_name = op.is(Trait::foreach) || op.is(Trait::fused_optimizer) || op.is(Trait::grad_scaler);
  // Scalars packed in one tensor cannot be cut with the lists.
  return by_name && !op.arguments.empty() && op.arguments[0].is_list &&
         std::ranges::none_of(op.arguments, [](const Argument& a) { return a.name == "scalars" && !a.is_list; });
}

template <class T>
std::vector<T> slice(const std::vector<T>& items, std::size_t begin, std::size_t end) {
  return {items.begin() + static_cast<std::ptrdiff_t>(begin), items.begin() + static_cast<std::ptrdiff_t>(end)};
}

Operator piece_of(const Operator& op, std::size_t begin, std::size_t end) {
  const std::size_t length = op.arguments[0].items.size();
  Operator piece{.name = op.name, .overload = op.overload, .flags = op.flags};
  for (const Argument& argument : op.arguments) {
    const bool cut = argument.is_list && argument.items.size() == length;
    piece.arguments.push_back(
        {argument.name, cut ? slice(argument.items, begin, end) : argument.items, argument.is_list});
  }
  // The results are whole lists, one after another, and then any single tensors.
  std::size_t list = 0;
  for (; list + length <= op.outputs.size(); list += length)
    std::ranges::copy(slice(op.outputs, list + begin, list + end), std::back_inserter(piece.outputs));
  std::ranges::copy(slice(op.outputs, list, op.outputs.size()), std::back_inserter(piece.outputs));
  return piece;
}

// The storage that a tensor's strides span.
Bytes extent_of(const TensorMeta& tensor) {
  if (tensor.numel() == 0) return {};
  double elements = 1;
  for (std::size_t i = 0; i < tensor.sizes.size(); ++i)
    elements += static_cast<double>(tensor.sizes[i] - 1) * static_cast<double>(tensor.strides.at(i));
  return {elements * element_bytes(tensor.dtype)};
}

}  // namespace

std::string digest(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (const unsigned char c : text) hash = (hash ^ c) * 0x100000001b3;
  return fmt::format("{:016x}", hash);
}

std::string key_of(const Operator& op) {
  std::string text = op.name + '.' + op.overload;
  for (const Argument& argument : op.arguments) {
    text += fmt::format(" {}=", argument.name);
    for (const Item& item : argument.items) text += item_text(item) + ';';
  }
  for (const TensorMeta& output : op.outputs) text += " >" + layout_text(output);
  const Flags& flags = op.flags;
  return digest(fmt::format("{} {:d}{:d}{:d}{:d}{:d}{:d}", text, flags.matmul_tf32, flags.matmul_fp16_accumulation,
                            flags.cudnn_enabled, flags.cudnn_tf32, flags.cudnn_benchmark, flags.deterministic));
}

std::string brief(const Operator& op) {
  constexpr std::size_t shown = 3;
  std::vector<std::string> tensors = input_texts(op);
  if (tensors.size() > shown) {
    tensors.resize(shown);
    tensors.emplace_back("...");
  }
  return fmt::format("{}({})", without_aten(op.name), fmt::join(tensors, ", "));
}

Bytes footprint_of(const Operator& op) {
  Bytes total;
  for (const TensorMeta* input : op.inputs()) total.count += extent_of(*input).count;
  if (op.is(Trait::in_place)) return total;
  for (const TensorMeta& output : op.outputs) total.count += extent_of(output).count;
  return total;
}

std::vector<Operator> pieces_of(const Operator& op, Bytes most) {
  if (!works_on_lists(op) || footprint_of(op).count <= most.count) return {op};
  const std::size_t length = op.arguments[0].items.size();
  std::vector<Operator> pieces;
  std::size_t begin = 0;
  double bytes = 0;
  for (std::size_t i = 0; i < length; ++i) {
    const double more = footprint_of(piece_of(op, i, i + 1)).count;
    if (i > begin && bytes + more > most.count) {
      pieces.push_back(piece_of(op, std::exchange(begin, i), i));
      bytes = 0;
    }
    bytes += more;
  }
  pieces.push_back(piece_of(op, begin, length));
  return pieces;
}

}  // namespace steptime
