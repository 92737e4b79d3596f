// Kernels whose grid follows the number of rows, and not of elements. With few long rows, a few threads each walk far,
// and most of the GPU idles. The sizes of blocks are those of PyTorch's kernels.
#include <algorithm>
#include <cmath>

#include "rules.h"
#include "tracer/format/overloaded.h"

namespace steptime::rules {
namespace {

constexpr double vector_bytes = 16;

double turns(double elements, double at_once) { return std::ceil(elements / at_once); }

// ScanUtils.cuh. A single row goes to CUB, which fills the GPU, unless positions are wanted too.
double scan_loads(const Operator& op) {
  const TensorMeta& input = op.tensor("self");
  const double length = row_length(op, input);
  if (length == input.numel() && op.find("indices") == nullptr) return 0;
  const std::int64_t dim = op.integer("dim");
  if (input.dim() > 0 && dim != -1 && dim != input.dim() - 1) return length;  // a thread to each column
  const double lean = std::ceil(std::log2(length)) - std::ceil(std::log2(input.numel() / length));
  const double threads_to_a_row = std::exp2(std::clamp(std::trunc((9 + lean) / 2), 4.0, 9.0));
  return turns(length, 2 * threads_to_a_row);
}

// SoftMax.cu gives a block to each slice. Only where the columns are few do several threads share one.
double outer_softmax_loads(const Operator& op, double length) {
  constexpr double most_threads = 1024, few_columns = 64;
  const TensorMeta& result = op.output();
  const auto dim = (op.integer("dim") + result.dim()) % result.dim();
  const double columns = product_of({result.sizes.begin() + dim + 1, result.sizes.end()});
  const bool shared = columns <= few_columns && length >= few_columns;
  return turns(length, shared ? std::exp2(std::floor(std::log2(most_threads / columns))) : 1);
}

// A block to each row, which it goes over once for each statistic and once for the result.
double row_loads(const Operator& op, const Kernel& kernel, const RowShape& rows) {
  const double vector = vector_bytes / element_bytes(kernel.dtype);
  const double softmax_passes = rows.backward ? 2 : 3;
  switch (rows.kind) {
    case RowShape::Kind::softmax: return softmax_passes * turns(rows.length, 1024 * vector);
    case RowShape::Kind::outer_softmax: return softmax_passes * outer_softmax_loads(op, rows.length);
    case RowShape::Kind::group_norm: return turns(rows.backward ? op.number_or("HxW", 1) : rows.length, 512);
    case RowShape::Kind::layer_norm: break;
  }
  return op.find("normalized_shape") != nullptr ? 2 * turns(rows.length, 128 * 4) : 0;
}

}  // namespace

double serial_loads(const Operator& op, const Kernel& kernel) {
  constexpr double unrolled = 4;  // assumed: the loads that a plain loop has under way at once
  return std::visit(
      Overloaded{[&](const ReductionShape& shape) { return shape.scan ? scan_loads(op) : 0; },
                 [&](const RowShape& rows) { return op.is(Trait::attention) ? 0 : row_loads(op, kernel, rows); },
                 [&](const BatchNormShape& shape) {  // a block to each channel
                   const bool by_channel = shape.training && !shape.cudnn && !shape.channels_last;
                   return by_channel ? turns(shape.elements / shape.channels, 512 * unrolled) : 0;
                 },
                 [&](const PoolingShape& shape) {  // a thread to each result
                   return op.is(Trait::pooling) && !shape.backward ? turns(shape.window, unrolled) : 0;
                 },
                 [](const auto&) { return 0.0; }},
      kernel.sweep);
}

}  // namespace steptime::rules
