#include "estimator/runner/cuda/direct_calls.h"

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

#include "steptime/units.h"

// cuDNN 9 prefers its graph interface, but keeps this shorter one, which tries the algorithms for us.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace steptime::real {
namespace {

constexpr float one = 1;
constexpr float zero = 0;
constexpr int most_algorithms = 8;
constexpr std::size_t mebibyte = std::size_t{1} << 20U;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuBLASLt: ") + cublasLtGetStatusString(status));
}

void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) throw std::runtime_error(std::string("cuDNN: ") + cudnnGetErrorString(status));
}

// Calls a library's Create function, and owns what it made.
template <class Object, class Status, class... Formals, class Destroy, class... Arguments>
std::shared_ptr<Object> create(Status (*make)(Object**, Formals...), Destroy destroy, Arguments... arguments) {
  Object* made = nullptr;
  check(make(&made, static_cast<Formals>(arguments)...));
  return {made, destroy};
}

Milliseconds time_once(const std::function<void()>& work) {
  const auto start = create(cudaEventCreate, cudaEventDestroy);
  const auto stop = create(cudaEventCreate, cudaEventDestroy);
  work();  // loads the kernel, and keeps the GPU busy while the rest is queued
  check(cudaEventRecord(start.get(), nullptr));
  work();
  check(cudaEventRecord(stop.get(), nullptr));
  check(cudaEventSynchronize(stop.get()));
  float ms = 0;
  check(cudaEventElapsedTime(&ms, start.get(), stop.get()));
  return Milliseconds{ms};
}

// cuBLAS is column-major, so the row-major C = A B' is its C' = B A', with B read transposed.
std::function<void()> prepare_product(const Operator& op, const DeviceOperands& operands) {
  static constexpr std::size_t workspace_bytes = 32 * mebibyte;  // as NVIDIA advises for Hopper
  const TensorMeta& a = op.tensor("self");
  const std::int64_t rows = a.size(0);
  const std::int64_t depth = a.size(1);
  const std::int64_t columns = op.output().size(1);
  const cudaDataType_t half = a.dtype == DType::float16 ? CUDA_R_16F : CUDA_R_16BF;
  const cudaDataType_t type = a.dtype == DType::float32 ? CUDA_R_32F : half;
  const cublasComputeType_t compute = op.flags.matmul_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;

  const auto handle = create(cublasLtCreate, cublasLtDestroy);
  const auto workspace = create(cudaMalloc, cudaFree, workspace_bytes);
  const auto product = create(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy, compute, CUDA_R_32F);
  const cublasOperation_t transposed = CUBLAS_OP_T;
  check(cublasLtMatmulDescSetAttribute(product.get(), CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof transposed));
  const auto layout = [&](std::int64_t height, std::int64_t width) {
    return create(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, type, height, width, height);
  };
  const auto left = layout(depth, columns);
  const auto right = layout(depth, rows);
  const auto result = layout(columns, rows);
  const auto preference = create(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
  check(cublasLtMatmulPreferenceSetAttribute(preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                             &workspace_bytes, sizeof workspace_bytes));
  std::array<cublasLtMatmulHeuristicResult_t, most_algorithms> candidates{};
  int count = 0;
  check(cublasLtMatmulAlgoGetHeuristic(handle.get(), product.get(), left.get(), right.get(), result.get(), result.get(),
                                       preference.get(), most_algorithms, candidates.data(), &count));

  std::function<void()> fastest;
  Milliseconds shortest{std::numeric_limits<double>::infinity()};
  for (const cublasLtMatmulHeuristicResult_t& candidate : std::span(candidates).first(count)) {
    if (candidate.state != CUBLAS_STATUS_SUCCESS) continue;
    const auto call = [=, algorithm = candidate.algo] {
      check(cublasLtMatmul(handle.get(), product.get(), &one, operands.second, left.get(), operands.first, right.get(),
                           &zero, operands.result, result.get(), operands.result, result.get(), &algorithm,
                           workspace.get(), workspace_bytes, nullptr));
    };
    if (const Milliseconds time = time_once(call); time < shortest) {
      shortest = time;
      fastest = call;
    }
  }
  if (!fastest) throw std::runtime_error("cuBLASLt has no algorithm for this product");
  return fastest;
}

// For two dimensions, channels last, and one group.
std::function<void()> prepare_convolution(const Operator& op, const DeviceOperands& operands) {
  static constexpr std::size_t workspace_bytes = 1024 * mebibyte;
  const DType dtype = op.output().dtype;
  const cudnnDataType_t half = dtype == DType::float16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
  const cudnnDataType_t type = dtype == DType::float32 ? CUDNN_DATA_FLOAT : half;
  const auto size = [](const TensorMeta& tensor, int dim) { return static_cast<int>(tensor.size(dim)); };
  const auto setting = [&](const char* name, std::size_t dim) { return static_cast<int>(op.integers(name).at(dim)); };
  const auto describe = [&](const TensorMeta& t) {
    auto images = create(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
    check(cudnnSetTensor4dDescriptor(images.get(), CUDNN_TENSOR_NHWC, type, size(t, 0), size(t, 1), size(t, 2),
                                     size(t, 3)));
    return images;
  };

  const auto handle = create(cudnnCreate, cudnnDestroy);
  const auto workspace = create(cudaMalloc, cudaFree, workspace_bytes);
  const auto input = describe(op.tensor("input"));
  const auto output = describe(op.output());
  const TensorMeta& weight = op.tensor("weight");
  const auto filter = create(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
  check(cudnnSetFilter4dDescriptor(filter.get(), type, CUDNN_TENSOR_NHWC, size(weight, 0), size(weight, 1),
                                   size(weight, 2), size(weight, 3)));
  const auto convolution = create(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);
  check(cudnnSetConvolution2dDescriptor(convolution.get(), setting("padding", 0), setting("padding", 1),
                                        setting("stride", 0), setting("stride", 1), setting("dilation", 0),
                                        setting("dilation", 1), CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
  // For float32, the default math allows TF32.
  const bool plain_float = dtype == DType::float32 && !op.flags.cudnn_tf32;
  const cudnnMathType_t fast = dtype == DType::float32 ? CUDNN_DEFAULT_MATH : CUDNN_TENSOR_OP_MATH;
  check(cudnnSetConvolutionMathType(convolution.get(), plain_float ? CUDNN_FMA_MATH : fast));

  // They come back sorted by time, each with the math that it used.
  std::array<cudnnConvolutionFwdAlgoPerf_t, std::size_t{2} * most_algorithms> tried{};
  int count = 0;
  check(cudnnFindConvolutionForwardAlgorithmEx(handle.get(), input.get(), operands.first, filter.get(), operands.second,
                                               convolution.get(), output.get(), operands.result, tried.size(), &count,
                                               tried.data(), workspace.get(), workspace_bytes));
  const auto found = std::span(tried).first(count);
  const auto best = std::ranges::find(found, CUDNN_STATUS_SUCCESS, &cudnnConvolutionFwdAlgoPerf_t::status);
  if (best == found.end()) throw std::runtime_error("cuDNN has no algorithm for this convolution");
  if (!plain_float) check(cudnnSetConvolutionMathType(convolution.get(), best->mathType));
  return [=, algorithm = best->algo] {
    check(cudnnConvolutionForward(handle.get(), &one, input.get(), operands.first, filter.get(), operands.second,
                                  convolution.get(), algorithm, workspace.get(), workspace_bytes, &zero, output.get(),
                                  operands.result));
  };
}

std::function<void()> prepare(const Operator& op, const DeviceOperands& operands) {
  check(cudaSetDevice(0));
  return op.name.starts_with("cudnn::") ? prepare_convolution(op, operands) : prepare_product(op, operands);
}

}  // namespace

extern "C" PrepareDirectCall steptime_direct_calls() { return prepare; }

}  // namespace steptime::real
