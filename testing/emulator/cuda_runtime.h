// A stand-in for CUDA's header, so that tests can run the real .cu kernels on the host under ASan.
//
// Blocks run one after another, and a block's threads are fibers that switch only at barriers and
// warp operations. Their order is shuffled at every switch, so a missing barrier gives a wrong
// answer, and a barrier that some threads never reach fails the launch. It knows nothing of the
// hardware's memory ordering or resource limits.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // one block at a time, so one copy serves

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
inline dim3 threadIdx, blockIdx, blockDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
using cudaStream_t = struct CUstream_st*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace emulator {
cudaError_t run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
void wait_for_block();
// Waits for the whole warp, and returns what each of its lanes offered.
const int* share_with_warp(unsigned mask, int value);
}  // namespace emulator

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return emulator::run_grid(config->gridDim.x, config->blockDim.x, [&] { kernel(arguments...); });
}

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  std::memset(to, value, bytes);
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorLaunchFailure ? "threads wait at a barrier that others never reach"
                                          : "invalid launch configuration";
}

inline void __syncthreads() { emulator::wait_for_block(); }

template <class T>
T atomicAdd(T* address, T value) {
  const T before = *address;
  *address += value;
  return before;
}

inline int __shfl_sync(unsigned mask, int value, int lane) {
  return emulator::share_with_warp(mask, value)[lane % 32];
}

inline int __shfl_up_sync(unsigned mask, int value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const int* votes = emulator::share_with_warp(mask, vote);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= unsigned(votes[lane]) << lane;
  return ballot;
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __popcll(unsigned long long bits) { return std::popcount(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
