// Kernel launches, and the calls that nvcc writes for them. A kernel's arguments are opaque here.
#include <cxxabi.h>

#include <unordered_map>

#include "mock.h"

namespace mock {
namespace {

struct Kernel {
  const char* symbol = "a kernel that was compiled at run time";
  const char* name = nullptr;
  size_t max_shared_bytes = kSharedBytes;
};

struct LaunchShape {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

// A stack, since the arguments of a launch with <<< >>> may themselves launch kernels.
thread_local std::vector<LaunchShape> pending_shapes;

Kernel& kernel_of(const void* function) {
  return global<std::unordered_map<const void*, Kernel>>()[function];
}

// Made at the first launch, since PyTorch registers tens of thousands of kernels.
const char* name_of(Kernel& kernel) {
  if (!kernel.name) kernel.name = abi::__cxa_demangle(kernel.symbol, nullptr, nullptr, nullptr);
  if (!kernel.name) kernel.name = kernel.symbol;
  return kernel.name;
}

bool fits(dim3 shape, dim3 limit) {
  return shape.x && shape.y && shape.z && shape.x <= limit.x && shape.y <= limit.y &&
         shape.z <= limit.z;
}

std::string to_text(dim3 shape) {
  using std::to_string;
  return to_string(shape.x) + "x" + to_string(shape.y) + "x" + to_string(shape.z);
}

}  // namespace

cudaError_t launch(cudaStream_t handle, Work work) {
  Lock lock;
  if (stream_of(handle).device != use_current_device()) {
    return refuse(cudaErrorInvalidResourceHandle,
                  std::string("a launch on a stream of another device: ") + work.name);
  }
  return submit(handle, std::move(work));
}

cudaError_t launch(cudaStream_t handle, const void* function, dim3 grid, dim3 block,
                   size_t shared_bytes) {
  Lock lock;
  Kernel& kernel = kernel_of(function);
  const char* name = name_of(kernel);
  if (!fits(grid, {kMaxGridWidth, kMaxGridHeight, kMaxGridHeight})) {
    return refuse(cudaErrorInvalidConfiguration, "a grid of " + to_text(grid) + ": " + name);
  }
  if (!fits(block, {kMaxThreads, kMaxThreads, kMaxBlockDepth}) ||
      block.x * block.y * block.z > kMaxThreads) {
    return refuse(cudaErrorInvalidConfiguration, "a block of " + to_text(block) + ": " + name);
  }
  if (shared_bytes > kernel.max_shared_bytes) {
    return refuse(cudaErrorInvalidValue,
                  std::to_string(shared_bytes) + " bytes of shared memory: " + name);
  }
  return launch(handle, {Work::Kind::kKernel, name});
}

extern "C" {

void** __cudaRegisterFatBinary(void*) { return &global<void*>(); }

void __cudaRegisterFunction(void**, const char* function, char*, const char* symbol) {
  Lock lock;
  kernel_of(function) = {symbol};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  pending_shapes.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  const LaunchShape shape = pending_shapes.back();
  pending_shapes.pop_back();
  *grid = shape.grid;
  *block = shape.block;
  *shared_bytes = shape.shared_bytes;
  return answer(stream, shape.stream);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return answer(kernel, function);
}

cudaError_t __cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**,
                               size_t shared_bytes, cudaStream_t stream) {
  return launch(stream, function, grid, block, shared_bytes);
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**,
                             size_t shared_bytes, cudaStream_t stream) {
  return launch(stream, function, grid, block, shared_bytes);
}

cudaError_t cudaLaunchCooperativeKernel(const void* function, dim3 grid, dim3 block, void**,
                                        size_t shared_bytes, cudaStream_t stream) {
  return launch(stream, function, grid, block, shared_bytes);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void**) {
  return launch(config->stream, function, config->gridDim, config->blockDim,
                config->dynamicSmemBytes);
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  Lock lock;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (size_t(value) > kOptInSharedBytes) return fail(cudaErrorInvalidValue);
  kernel_of(function).max_shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = kMaxThreads;
  attributes->maxDynamicSharedSizeBytes = kSharedBytes;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = settings().capability;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*,
                                                                   int threads, size_t, unsigned) {
  return answer(blocks, threads > 0 ? kMaxThreads / threads : 0);
}

}  // extern "C"
}  // namespace mock
