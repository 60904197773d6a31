// Copies and fills. Without real memory, a download writes zeros and the others do nothing.
#include <cstring>

#include "mock.h"

namespace mock {
namespace {

// Rows of bytes, each `pitch` bytes after the last.
struct Rows {
  const void* start;
  size_t pitch;

  char* operator[](size_t row) const {
    return static_cast<char*>(const_cast<void*>(start)) + row * pitch;
  }
};

bool is_on_device(const std::shared_ptr<const Block>& block) {
  return block && block->device != Block::kPinned;
}

// The addresses say which way it goes, so the caller's cudaMemcpyKind is not needed.
cudaError_t copy(Rows to, Rows from, size_t width, size_t height, cudaStream_t handle) {
  Lock lock;
  if (width == 0 || height == 0) return cudaSuccess;
  const auto target = block_at(to.start), source = block_at(from.start);
  const bool to_device = is_on_device(target), from_device = is_on_device(source);
  if (!target || !source) {
    // A graph would keep the address of memory that nothing keeps alive.
    if (const auto& capture = stream_of(handle).capture) {
      return capture->invalidate(cudaErrorStreamCaptureUnsupported,
                                 "a copy with pageable memory during a capture");
    }
    ++counts().pageable_copies;
  }

  Work work{Work::Kind::kCopy, "a copy"};
  work.uses("target", to.start);
  work.uses("source", from.start);
  if (to_device && !from_device) work.uploaded_bytes = width * height;
  if (from_device && !to_device) work.downloaded_bytes = width * height;
  if (settings().has_real_memory || !(to_device || from_device)) {
    work.effect = [=] {
      for (size_t row = 0; row < height; ++row) std::memcpy(to[row], from[row], width);
    };
  } else if (!to_device) {
    work.effect = [=] {
      for (size_t row = 0; row < height; ++row) std::memset(to[row], 0, width);
    };
  }
  return submit(handle, std::move(work));
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return copy({to, bytes}, {from, bytes}, bytes, 1, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return copy({to, bytes}, {from, bytes}, bytes, 1, stream);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind, cudaStream_t stream) {
  return copy({to, to_pitch}, {from, from_pitch}, width, height, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  Lock lock;
  if (auto error = check_capture_modes("cudaMemcpy")) return error;
  count_synchronisation();
  return copy({to, bytes}, {from, bytes}, bytes, 1, cudaStreamLegacy);
}

cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
  if (width == 0 || height == 0) return cudaSuccess;
  Work work{Work::Kind::kMemset, "a memset"};
  work.uses("target", to);
  if (settings().has_real_memory) {
    work.effect = [=, rows = Rows{to, pitch}] {
      for (size_t row = 0; row < height; ++row) std::memset(rows[row], value, width);
    };
  }
  return submit(stream, std::move(work));
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return cudaMemset2DAsync(to, bytes, value, bytes, 1, stream);
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, cudaStreamLegacy);
}

}  // extern "C"
}  // namespace mock
