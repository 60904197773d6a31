// The driver and NVML, as far as PyTorch asks.
#include <cuda.h>
#include <dlfcn.h>

#include "mock.h"

namespace mock {
namespace {

CUresult as_result(cudaError_t error) { return CUresult(error); }  // the two share their numbers

int unsupported_entry_point() {
  return refuse(cudaErrorNotSupported, "a function that was looked up in the driver is not mocked");
}

}  // namespace

extern "C" {

// NVRTC and static runtimes start with this, and would go on to the driver's private tables.
CUresult cuInit(unsigned) { return CUDA_ERROR_NO_DEVICE; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  return as_result(answer(text, cudaGetErrorString(cudaError_t(error))));
}

CUresult cuGetErrorName(CUresult error, const char** text) { return cuGetErrorString(error, text); }
CUresult cuDeviceGet(CUdevice* device, int index) { return as_result(answer(device, index)); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return as_result(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  Lock lock;
  answer(flags, 0);
  return as_result(answer(is_active, device_at(device).has_context));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  Lock lock;
  int index;
  cudaGetDevice(&index);
  Device& device = device_at(index);
  return as_result(answer(context, device.has_context ? CUcontext(&device) : nullptr));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice index) {
  Lock lock;
  device_at(index).has_context = true;
  return as_result(answer(context, CUcontext(&device_at(index))));
}

// PyTorch launches the kernels that it compiles at run time with this.
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void**, void**) {
  return as_result(launch(stream, function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
                          shared_bytes));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  static void* const self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *function = dlsym(self, name);
  // PyTorch looks up its whole table at once, and calls little of it.
  if (!*function) *function = reinterpret_cast<void*>(unsupported_entry_point);
  return answer(status, cudaDriverEntryPointSuccess);
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, status);
}
#endif

int nvmlInit() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, settings().physical_gpus); }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { return answer(count, 0); }

}  // extern "C"
}  // namespace mock
