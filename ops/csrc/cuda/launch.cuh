#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace roiserve::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// Grids have one dimension, since the other two stop at 65,535 blocks.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Stream& stream, int64_t blocks, int threads,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::runtime_error("CUDA: the input is too large for one launch");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(stream.handle);
  check(cudaSetDevice(stream.device));  // our runtime is linked statically: it is not the host's
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class T>
void fill_with_zeros(const Stream& stream, T* values, int64_t count) {
  if (count == 0) return;
  check(cudaSetDevice(stream.device));
  check(cudaMemsetAsync(values, 0, count * sizeof(T), static_cast<cudaStream_t>(stream.handle)));
}

}  // namespace roiserve::cuda
