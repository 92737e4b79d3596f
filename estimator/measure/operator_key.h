// What is timed for an operator, and the name under which the time is kept.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "steptime/operator.h"
#include "steptime/units.h"

namespace steptime {

// Names that the worker knows besides PyTorch's. The first two take the arguments of mm and of convolution.
constexpr std::string_view cublaslt_product = "cublaslt::matmul";
constexpr std::string_view cudnn_convolution = "cudnn::convolution";
constexpr std::string_view python_view = "python::view";
constexpr std::string_view python_launch = "python::launch";

// Sixteen hexadecimal digits, the same on every machine and in every release.
[[nodiscard]] std::string digest(std::string_view text);

// Equal for calls with the same arguments, layouts and flags. Files of benchmarks depend on it.
[[nodiscard]] std::string key_of(const Operator& op);

// For people: "mm(float32[8,64], float32[64,32])", with the first few tensors only.
[[nodiscard]] std::string brief(const Operator& op);

// Of the arguments and the results together; those changed in place count once.
[[nodiscard]] Bytes footprint_of(const Operator& op);

// An optimizer's operator holds the whole model, so its lists are cut into pieces of about `most` bytes, whose times
// add up. Any other operator is its own one piece.
[[nodiscard]] std::vector<Operator> pieces_of(const Operator& op, Bytes most = Bytes{0x1p30});

}  // namespace steptime
