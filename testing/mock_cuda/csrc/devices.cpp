// The cards, which are all alike and resemble a T4, and their contexts.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "mock.h"

namespace mock {
namespace {

constexpr int kMultiprocessors = 40, kWarpSize = 32, kRegisters = 65536, kHighestPriority = -5;
thread_local int current_device = 0;

int variable(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : fallback;
}

// CUDA reads the list up to the first entry that names no card.
int count_visible(int physical_gpus) {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return physical_gpus;
  for (int count = 0;; ++count) {
    char* end;
    const long index = std::strtol(list, &end, 10);
    if (end == list || index < 0 || index >= physical_gpus) return count;
    list = *end == ',' ? end + 1 : end;
  }
}

bool exists(int device) { return 0 <= device && device < settings().visible_gpus; }

}  // namespace

Settings::Settings()
    : physical_gpus(variable("MOCK_CUDA_GPUS", 1)),
      visible_gpus(count_visible(physical_gpus)),
      capability(variable("MOCK_CUDA_CAPABILITY", 75)),
      bytes_per_gpu(size_t(variable("MOCK_CUDA_MEBIBYTES", 14'500)) << 20),
      has_real_memory(variable("MOCK_CUDA_REAL_MEMORY", 0)) {}

Device& device_at(int index) { return global<std::map<int, Device>>()[index]; }

int use_current_device() {
  Lock lock;
  device_at(current_device).has_context = true;
  return current_device;
}

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = settings().visible_gpus;
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  current_device = device;
  use_current_device();  // since CUDA 12, choosing a device is enough to make its context
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  *card = {};
  std::strcpy(card->name, "Mock GPU");
  card->uuid.bytes[0] = card->pciBusID = device + 1;
  card->major = settings().capability / 10;
  card->minor = settings().capability % 10;
  card->totalGlobalMem = settings().bytes_per_gpu;
  card->multiProcessorCount = kMultiprocessors;
  card->warpSize = kWarpSize;
  card->maxBlocksPerMultiProcessor = 16;
  card->maxThreadsPerBlock = card->maxThreadsPerMultiProcessor = kMaxThreads;
  card->regsPerBlock = card->regsPerMultiprocessor = kRegisters;
  card->sharedMemPerBlock = kSharedBytes;
  card->sharedMemPerBlockOptin = card->sharedMemPerMultiprocessor = kOptInSharedBytes;
  std::ranges::copy(std::array{kMaxThreads, kMaxThreads, kMaxBlockDepth}, card->maxThreadsDim);
  std::ranges::copy(std::array{kMaxGridWidth, kMaxGridHeight, kMaxGridHeight}, card->maxGridSize);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp card;
  if (auto error = cudaGetDeviceProperties(&card, device)) return error;
  const std::pair<cudaDeviceAttr, size_t> known[] = {
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrComputeCapabilityMinor, card.minor},
      {cudaDevAttrMultiProcessorCount, card.multiProcessorCount},
      {cudaDevAttrWarpSize, card.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, card.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, card.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxBlocksPerMultiprocessor, card.maxBlocksPerMultiProcessor},
      {cudaDevAttrMaxRegistersPerBlock, card.regsPerBlock},
      {cudaDevAttrMaxGridDimX, card.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, card.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, card.maxGridSize[2]},
      {cudaDevAttrMaxSharedMemoryPerBlock, card.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, card.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, card.sharedMemPerMultiprocessor},
  };
  for (auto [name, amount] : known) {
    if (name == attribute) return answer(value, amount);
  }
  return answer(value, 0);  // most others ask whether the card has some feature
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) { return answer(can_access, 0); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  answer(lowest, 0);
  return answer(highest, kHighestPriority);
}

}  // extern "C"
}  // namespace mock
