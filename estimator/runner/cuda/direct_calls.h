// cuBLASLt and cuDNN called without PyTorch, as a check on a calibration. This is the one part that needs the CUDA
// toolkit; it is a library of its own, and this header is free of both CUDA and LibTorch.
#pragma once

#include <functional>

#include "steptime/operator.h"

namespace steptime::real {

struct DeviceOperands {
  const void* first;
  const void* second;
  void* result;
};

// Picks the library's fastest algorithm for an operator named in estimator/measure/operator_key.h, and returns a
// function that queues it on the default stream. Both throw std::runtime_error.
using PrepareDirectCall = std::function<void()> (*)(const Operator& op, const DeviceOperands& operands);

}  // namespace steptime::real
