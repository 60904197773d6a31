// Error codes, and the reports of broken rules.
#include <cstdio>
#include <utility>

#include "mock.h"

namespace mock {
namespace {

constexpr char kViolationPrefix[] = "mock CUDA violation: ";  // also in counters.py
thread_local cudaError_t last_error = cudaSuccess;

}  // namespace

cudaError_t fail(cudaError_t error) { return last_error = error; }

void report(const std::string& violation) {
  Lock lock;
  counts().violations.push_back(violation);
  std::fprintf(stderr, "%s%s\n", kViolationPrefix, violation.c_str());
}

cudaError_t refuse(cudaError_t error, const std::string& violation) {
  report(violation);
  return fail(error);
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// In CUDA's words, since callers search them.
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorNotSupported:
      return "operation not supported";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    default:
      return "refused by the mock, which printed why";
  }
}

// For the stubs that imports.py writes.
int mock_cuda_unsupported(const char* call) {
  return refuse(cudaErrorNotSupported, std::string(call) + " is not mocked");
}

}  // extern "C"
}  // namespace mock
