// Stream capture, and what is forbidden while it lasts.
#include <utility>

#include "mock.h"

namespace mock {
namespace {

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

auto& open_captures() { return global<std::vector<std::shared_ptr<Capture>>>(); }
bool is_own(const Capture& capture) { return capture.thread == std::this_thread::get_id(); }

// As NVIDIA's header has it, under cudaThreadExchangeStreamCaptureMode.
bool forbids_unsafe_calls(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (is_own(capture)) return capture.mode != cudaStreamCaptureModeRelaxed;
  return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

bool has_unjoined_fork(const Capture& capture) {
  Progress& awaited = capture.streams.front()->progress;
  for (Stream* stream : capture.streams) {
    if (awaited[stream] < stream->progress[stream]) return true;
  }
  return false;
}

void close_capture(const std::shared_ptr<Capture>& capture) {
  for (Stream* stream : std::exchange(capture->streams, {})) {
    stream->capture = nullptr;
    stream->progress.clear();
  }
  capture->has_ended = true;
  std::erase(open_captures(), capture);
}

}  // namespace

cudaError_t check_capture_modes(const std::string& call) {
  Lock lock;
  for (const auto& capture : open_captures()) {
    if (!forbids_unsafe_calls(*capture)) continue;
    const char* when = is_own(*capture) ? " during a capture" : " during another thread's capture";
    return capture->invalidate(cudaErrorStreamCaptureUnsupported, call + when);
  }
  return cudaSuccess;
}

cudaError_t check_legacy_stream(const Stream& stream, const std::string& call) {
  if (!stream.is_legacy) return cudaSuccess;
  for (const auto& capture : open_captures()) {
    for (const Stream* captured : capture->streams) {
      if (captured->device != stream.device || captured->flags & cudaStreamNonBlocking) continue;
      return capture->invalidate(cudaErrorStreamCaptureImplicit,
                                 call + " on the legacy stream while a blocking one is captured");
    }
  }
  return cudaSuccess;
}

cudaError_t check_no_capture_on(int device, const std::string& call) {
  for (const auto& capture : open_captures()) {
    if (capture->streams.front()->device != device) continue;
    return capture->invalidate(cudaErrorStreamCaptureUnsupported,
                               call + " during a capture on that device");
  }
  return cudaSuccess;
}

void check_for_escape(const std::string& call) {
  for (const auto& capture : open_captures()) {
    if (is_own(*capture)) return report("work escapes a capture: " + call);
  }
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  Lock lock;
  static unsigned long long last_id = 0;
  Stream& stream = stream_of(handle);
  if (stream.is_legacy) {
    return refuse(cudaErrorStreamCaptureUnsupported, "a capture of the legacy stream");
  }
  if (stream.capture) {
    return refuse(cudaErrorIllegalState, "a capture of a stream that is being captured");
  }
  stream.capture = std::make_shared<Capture>(Capture{
      ++last_id, mode, std::this_thread::get_id(), {&stream}, std::make_unique<CUgraph_st>()});
  open_captures().push_back(stream.capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  Lock lock;
  answer(graph, nullptr);
  const Stream& stream = stream_of(handle);
  const auto capture = stream.capture;
  if (!capture) return refuse(cudaErrorIllegalState, "the end of a capture that did not begin");
  if (capture->streams.front() != &stream) {
    return capture->invalidate(cudaErrorStreamCaptureUnmatched, "a capture ends on another stream");
  }
  if (capture->mode != cudaStreamCaptureModeRelaxed && !is_own(*capture)) {
    return capture->invalidate(cudaErrorStreamCaptureWrongThread,
                               "a capture ends on another thread");
  }
  const bool is_unjoined = has_unjoined_fork(*capture);
  close_capture(capture);
  if (capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (is_unjoined) {
    return refuse(cudaErrorStreamCaptureUnjoined, "a capture ends with a fork that has not joined");
  }
  ++counts().captures;
  return answer(graph, capture->graph.release());
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  Lock lock;
  const auto& capture = stream_of(handle).capture;
  if (!capture) return answer(status, cudaStreamCaptureStatusNone);
  return answer(status, capture->is_invalid ? cudaStreamCaptureStatusInvalidated
                                            : cudaStreamCaptureStatusActive);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependency_count) {
  Lock lock;
  if (const auto& capture = stream_of(handle).capture) {
    answer(id, capture->id);
    answer(graph, capture->graph.get());
  }
  answer(dependencies, nullptr);
  answer(dependency_count, 0);
  return cudaStreamIsCapturing(handle, status);
}

}  // extern "C"
}  // namespace mock
