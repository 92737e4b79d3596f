// A recorded operator made callable again, on random inputs with the recorded layouts.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <vector>

#include "estimator/measure/input_values.h"
#include "steptime/operator.h"

namespace steptime::real {

// A tensor with this layout, filled as `values` says. Place::gpu stands for `device`.
[[nodiscard]] at::Tensor build_tensor(const TensorMeta& meta, const InputValues& values, c10::Device device);

void apply_flags(const Flags& flags);

class Replay {
 public:
  // Builds the inputs, and checks them against the operator's schema. `op` must outlive it. Throws where they do not
  // fit, and where the operator has no kernel for the device.
  Replay(const Operator& op, c10::Device device);

  // The caller applies the operator's flags.
  std::vector<c10::IValue> run() const;  // NOLINT(modernize-use-nodiscard)

  // Runs it, and throws unless its first new result has the recorded sizes and dtype.
  void check_results() const;

  // Fills again the inputs that run() changes, whose values would otherwise drift to zero or infinity.
  void restore() const;

  // How the integer and boolean inputs were drawn.
  [[nodiscard]] const std::string& inputs() const { return inputs_; }

 private:
  [[nodiscard]] c10::IValue build_argument(const c10::Argument& formal, std::size_t& next_output);
  [[nodiscard]] c10::IValue build_item(const c10::Argument& formal, c10::TypePtr type, const Item& item,
                                       std::size_t position);
  void take_state_from_forward();

  const Operator& op_;
  c10::Device device_;
  c10::OperatorHandle handle_;
  std::vector<c10::IValue> arguments_;
  std::vector<std::pair<at::Tensor, InputValues>> changed_;
  std::string inputs_;
};

}  // namespace steptime::real
