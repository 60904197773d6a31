// Kernels with planted faults, to show that the emulator finds them. Exits 0 if all seems well.
#include <cuda_runtime.h>

#include <cstdio>
#include <string>
#include <vector>

enum Fault { kNone, kMissingBarrier, kDivergentBarrier, kSharedOverrun, kGlobalOverrun };

__global__ static void reverse(int fault, int* values) {
  __shared__ int staged[64];
  staged[threadIdx.x + (fault == kSharedOverrun)] = threadIdx.x;
  if (fault != kMissingBarrier && (fault != kDivergentBarrier || threadIdx.x)) __syncthreads();
  values[threadIdx.x + (fault == kGlobalOverrun)] = staged[63 - threadIdx.x];
}

int main(int, char** arguments) {
  std::vector<int> values(64);
  const cudaLaunchConfig_t config{1, 64, nullptr};
  if (const auto status =
          cudaLaunchKernelEx(&config, reverse, std::stoi(arguments[1]), &values[0])) {
    return std::fputs(cudaGetErrorString(status), stderr), 1;
  }
  for (int i = 0; i < 64; ++i) {
    if (values[i] != 63 - i) return std::fputs("wrong answer", stderr), 1;
  }
}
