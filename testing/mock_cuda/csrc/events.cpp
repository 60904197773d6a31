// Events. During a capture they are how a stream forks from it, and joins it again.
#include <algorithm>

#include "mock.h"

struct CUevent_st {
  int device;
  unsigned flags;
  bool is_recorded = false;
  std::shared_ptr<mock::Capture> capture = {};  // of the last record, if that was captured
  mock::Progress progress = {};
};

namespace mock {
namespace {

constexpr float kElapsedMilliseconds = 1;  // not zero, since callers divide by it

// A captured event stands for a place in a graph, and never happens.
cudaError_t check_not_captured(cudaEvent_t event, const std::string& call) {
  if (!event->capture) return cudaSuccess;
  return event->capture->invalidate(cudaErrorCapturedEvent, call + " of a captured event");
}

}  // namespace

extern "C" {

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return answer(event, new CUevent_st{use_current_device(), flags});
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  Lock lock;
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned flags) {
  Lock lock;
  const Stream& stream = stream_of(handle);
  if (stream.device != event->device) {
    return refuse(cudaErrorInvalidResourceHandle, "cudaEventRecord on a stream of another device");
  }
  if (auto error = check_legacy_stream(stream, "cudaEventRecord")) return error;
  event->is_recorded = true;
  event->capture = flags & cudaEventRecordExternal ? nullptr : stream.capture;
  event->progress = stream.progress;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
  Lock lock;
  Stream& stream = stream_of(handle);
  if (auto error = check_legacy_stream(stream, "cudaStreamWaitEvent")) return error;
  if (!event->capture) {
    if (!stream.capture || !event->is_recorded || flags & cudaEventWaitExternal) return cudaSuccess;
    return stream.capture->invalidate(cudaErrorStreamCaptureIsolation,
                                      "a capture waits for work from outside it");
  }
  if (event->capture->has_ended) {
    return refuse(cudaErrorInvalidValue, "a wait for an event of a capture that has ended");
  }
  if (stream.is_legacy) {
    return event->capture->invalidate(cudaErrorStreamCaptureImplicit,
                                      "the legacy stream waits for a captured event");
  }
  if (!stream.capture) {  // a fork
    stream.capture = event->capture;
    stream.capture->streams.push_back(&stream);
  } else if (stream.capture != event->capture) {
    event->capture->is_invalid = true;
    return stream.capture->invalidate(cudaErrorStreamCaptureMerge, "a capture waits for another");
  }
  for (const auto& [other, nodes] : event->progress) {
    stream.progress[other] = std::max(stream.progress[other], nodes);
  }
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock;
  if (auto error = check_not_captured(event, "cudaEventQuery")) return error;
  return check_capture_modes("cudaEventQuery");
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock;
  count_synchronisation();
  if (auto error = check_not_captured(event, "cudaEventSynchronize")) return error;
  return check_capture_modes("cudaEventSynchronize");
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  Lock lock;
  for (cudaEvent_t event : {start, end}) {
    if (auto error = check_not_captured(event, "cudaEventElapsedTime")) return error;
    if (!event->is_recorded || event->flags & cudaEventDisableTiming) {
      return refuse(cudaErrorInvalidResourceHandle, "cudaEventElapsedTime of an untimed event");
    }
  }
  return answer(milliseconds, kElapsedMilliseconds);
}

}  // extern "C"
}  // namespace mock
