// A mock of NVIDIA's libraries, for the real CUDA builds of PyTorch and ONNX Runtime to run over.
// Kernels do nothing, and all work is finished as soon as it is queued. So the mock checks rules
// and keeps counts, and shows no values, time or races.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace mock {

// The one T of the process. It is never destroyed, since libraries call CUDA as they load and exit.
template <class T>
T& global() {
  static T* const instance = new T();
  return *instance;
}

// One lock guards all state. Each entry point that touches any state holds it.
struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(global<std::recursive_mutex>()) {}
};

// Fills an output parameter, which may be optional.
template <class T, class Value>
cudaError_t answer(T* out, Value value) {
  if (out) *out = value;
  return cudaSuccess;
}

// errors.cpp

// Sets the thread's last error, and returns it.
cudaError_t fail(cudaError_t error);
// Records and prints a broken rule.
void report(const std::string& violation);
// Both of those.
cudaError_t refuse(cudaError_t error, const std::string& violation);

// devices.cpp

struct Settings {
  Settings();
  int physical_gpus, visible_gpus, capability;
  size_t bytes_per_gpu;
  bool has_real_memory;
};

struct Device {
  bool has_context = false;
  size_t bytes_in_use = 0;
};

inline const Settings& settings() { return global<Settings>(); }
Device& device_at(int index);
// The thread's device. It gets a context, as it does from nearly every call in CUDA.
int use_current_device();

// memory.cpp

struct Block {
  static constexpr int kPinned = -1;
  int device;  // or kPinned, for the host's pinned memory
  size_t bytes;
  bool is_freed = false;
};

// Null for pageable memory.
std::shared_ptr<const Block> block_at(const void* address);

// streams.cpp

// One piece of work for a stream, or one node of a graph.
struct Work {
  enum class Kind { kKernel, kMemset, kCopy, kCallback };
  struct Operand {
    const char* role;
    std::shared_ptr<const Block> block;
  };

  Kind kind;
  const char* name;
  int64_t convolution_flops = 0, gemm_flops = 0, uploaded_bytes = 0, downloaded_bytes = 0;
  std::vector<Operand> operands = {};
  std::function<void()> effect = {};

  // Remembers memory that must outlive any graph that has this work.
  void uses(const char* role, const void* address) {
    if (auto block = block_at(address)) operands.push_back({role, block});
  }
};

struct Capture;
using Stream = CUstream_st;
// For each stream of a capture, how many of its nodes come before some point.
using Progress = std::map<const Stream*, int>;

// Null is the current device's legacy stream.
Stream& stream_of(cudaStream_t handle);
// Does the work, or adds it to the stream's capture.
cudaError_t submit(cudaStream_t handle, Work work);
// Does the work, whether it comes from a stream or from a graph.
void perform(const Work& work);
void count_synchronisation();

// capture.cpp

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  std::vector<Stream*> streams;  // the first began it, and the others are forks
  std::unique_ptr<CUgraph_st> graph;
  bool is_invalid = false, has_ended = false;

  // Refuses a call, and spoils the capture as CUDA does.
  cudaError_t invalidate(cudaError_t error, const std::string& violation) {
    is_invalid = true;
    return refuse(error, violation);
  }
};

// For the calls that CUDA terms "potentially unsafe", which capture modes allow or forbid.
cudaError_t check_capture_modes(const std::string& call);
// The legacy stream waits for every blocking stream, so it cannot be used while one is captured.
cudaError_t check_legacy_stream(const Stream& stream, const std::string& call);
// Refuses a call if any thread, in any mode, is capturing on the device.
cudaError_t check_no_capture_on(int device, const std::string& call);
// Reports work that a capturing thread puts on another stream. CUDA would run it once, silently.
void check_for_escape(const std::string& call);

// kernels.cpp

// As `submit`, for a kernel, which must be on a stream of the current device.
cudaError_t launch(cudaStream_t handle, Work work);
cudaError_t launch(cudaStream_t handle, const void* function, dim3 grid, dim3 block,
                   size_t shared_bytes);

// counters.cpp, whose fields counters.py explains

struct Counts {
  int64_t launches, copies, pageable_copies, uploaded_bytes, downloaded_bytes;
  int64_t captures, replays, graphs, synchronisations;
  int64_t cudnn_plans, convolution_flops, gemm_flops;
  int64_t allocations, frees, pinned_bytes;
  std::map<std::string, int64_t, std::less<>> kernels;
  std::vector<std::string> violations;
};

inline Counts& counts() { return global<Counts>(); }
inline thread_local int64_t thread_synchronisations = 0;
void update_peaks(int device);

// The limits of the mock's card.
constexpr unsigned kMaxThreads = 1024, kMaxBlockDepth = 64;
constexpr unsigned kMaxGridWidth = INT32_MAX, kMaxGridHeight = 65535;
constexpr size_t kSharedBytes = 48 << 10, kOptInSharedBytes = 64 << 10;

}  // namespace mock

// NVIDIA's handles point to types that its headers leave undefined.

struct CUstream_st {
  int device;
  unsigned flags = cudaStreamDefault;
  int priority = 0;
  bool is_legacy = false;
  std::shared_ptr<mock::Capture> capture = {};
  mock::Progress progress = {};
};

struct CUgraph_st {
  std::vector<mock::Work> nodes;
};
