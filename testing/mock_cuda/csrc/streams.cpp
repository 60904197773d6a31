// Streams, the work that is queued on them, and waiting for it.
#include "mock.h"

namespace mock {
namespace {

cudaError_t check_host_may_ask(cudaStream_t handle, const std::string& call) {
  const Stream& stream = stream_of(handle);
  if (stream.capture) {
    return stream.capture->invalidate(cudaErrorStreamCaptureUnsupported,
                                      call + " of a stream that is being captured");
  }
  if (auto error = check_legacy_stream(stream, call)) return error;
  return check_capture_modes(call);
}

void count_kernel(const char* name) {
  auto& kernels = counts().kernels;
  auto entry = kernels.find(name);  // makes no string, unlike operator[]
  if (entry == kernels.end()) entry = kernels.emplace(name, 0).first;
  ++entry->second;
}

}  // namespace

Stream& stream_of(cudaStream_t handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) return *handle;
  const int device = use_current_device();
  auto& legacy_streams = global<std::map<int, Stream>>();
  return legacy_streams.try_emplace(device, Stream{.device = device, .is_legacy = true})
      .first->second;
}

cudaError_t submit(cudaStream_t handle, Work work) {
  Lock lock;
  Stream& stream = stream_of(handle);
  if (stream.capture) {
    if (stream.capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
    ++stream.progress[&stream];
    stream.capture->graph->nodes.push_back(std::move(work));
    return cudaSuccess;
  }
  if (auto error = check_legacy_stream(stream, work.name)) return error;
  check_for_escape(work.name);
  if (work.kind == Work::Kind::kKernel || work.kind == Work::Kind::kMemset) ++counts().launches;
  if (work.kind == Work::Kind::kCopy) ++counts().copies;
  perform(work);
  return cudaSuccess;
}

void perform(const Work& work) {
  for (const auto& [role, block] : work.operands) {
    // A card might fault, or might write over whatever has the memory now.
    if (block->is_freed) return report(std::string(work.name) + " uses a freed " + role);
  }
  if (work.kind == Work::Kind::kKernel) count_kernel(work.name);
  counts().convolution_flops += work.convolution_flops;
  counts().gemm_flops += work.gemm_flops;
  counts().uploaded_bytes += work.uploaded_bytes;
  counts().downloaded_bytes += work.downloaded_bytes;
  if (work.effect) work.effect();
}

void count_synchronisation() {
  ++counts().synchronisations;
  ++thread_synchronisations;
}

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return answer(stream, new Stream{use_current_device(), flags, priority});
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  Lock lock;
  const Stream& stream = stream_of(handle);
  if (stream.is_legacy) return fail(cudaErrorInvalidResourceHandle);
  if (!stream.capture) delete handle;  // a capture still points to its streams
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  Lock lock;
  return answer(priority, stream_of(handle).priority);
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Lock lock;
  return check_host_may_ask(handle, "cudaStreamQuery");
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Lock lock;
  count_synchronisation();
  return check_host_may_ask(handle, "cudaStreamSynchronize");
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  count_synchronisation();
  if (auto error = check_no_capture_on(use_current_device(), "cudaDeviceSynchronize")) return error;
  return check_capture_modes("cudaDeviceSynchronize");
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return submit(stream, {.kind = Work::Kind::kCallback, .name = "a callback", .effect = [=] {
                           function(data);
                         }});
}

}  // extern "C"
}  // namespace mock
