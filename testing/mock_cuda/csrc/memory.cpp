// Device memory and pinned memory.
//
// Device memory is normally bare address space. It costs nothing, and a host that touches it
// crashes. With real memory it is the host's heap, for emulated kernels to run on under ASan.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "mock.h"

namespace mock {
namespace {

constexpr size_t kAlignment = 512;

auto& blocks() { return global<std::map<const char*, std::shared_ptr<Block>>>(); }

void add_block(void* address, int device, size_t bytes) {
  blocks()[static_cast<char*>(address)] = std::make_shared<Block>(Block{device, bytes});
}

// Null unless a block that is still in use starts at the address.
Block* block_starting_at(void* address) {
  const auto found = blocks().find(static_cast<char*>(address));
  return found == blocks().end() || found->second->is_freed ? nullptr : found->second.get();
}

void* from_heap(size_t bytes) {
  void* address;
  return posix_memalign(&address, kAlignment, bytes) ? nullptr : address;
}

void* new_device_memory(size_t bytes) {
  if (settings().has_real_memory) {
    void* address = from_heap(bytes);
    // NaN as floats and -1 as integers, so that a kernel cannot count on zeros.
    return address ? std::memset(address, 0xff, bytes) : nullptr;
  }
  void* address =
      mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return address == MAP_FAILED ? nullptr : address;
}

void pin(void* address, size_t bytes) {
  use_current_device();
  add_block(address, Block::kPinned, bytes);
  counts().pinned_bytes += bytes;
}

cudaError_t unpin(void* address, const std::string& call) {
  if (auto error = check_capture_modes(call)) return error;
  Block* block = block_starting_at(address);
  if (!block || block->device != Block::kPinned) {
    return refuse(cudaErrorInvalidValue, call + " of memory that is not pinned");
  }
  counts().pinned_bytes -= block->bytes;
  block->is_freed = true;
  blocks().erase(static_cast<char*>(address));
  return cudaSuccess;
}

}  // namespace

std::shared_ptr<const Block> block_at(const void* address) {
  Lock lock;
  const auto* byte = static_cast<const char*>(address);
  const auto next = blocks().upper_bound(byte);
  if (next == blocks().begin()) return nullptr;
  const auto& [start, block] = *std::prev(next);
  return byte < start + block->bytes ? block : nullptr;
}

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
  Lock lock;
  const int index = use_current_device();
  Device& device = device_at(index);
  *address = nullptr;
  if (auto error = check_capture_modes("cudaMalloc")) return error;
  if (bytes == 0) return cudaSuccess;
  if (bytes <= settings().bytes_per_gpu - device.bytes_in_use) *address = new_device_memory(bytes);
  if (!*address) return fail(cudaErrorMemoryAllocation);
  add_block(*address, index, bytes);
  device.bytes_in_use += bytes;
  update_peaks(index);
  ++counts().allocations;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  Lock lock;
  if (!address) {  // the customary way to make a context
    use_current_device();
    return cudaSuccess;
  }
  if (auto error = check_capture_modes("cudaFree")) return error;
  Block* block = block_starting_at(address);
  if (!block || block->device == Block::kPinned) {
    return refuse(cudaErrorInvalidValue, "cudaFree of memory that is not allocated");
  }
  device_at(block->device).bytes_in_use -= block->bytes;
  block->is_freed = true;
  ++counts().frees;
  // Bare address space is never handed out again, so that a stale pointer is always known for one.
  if (settings().has_real_memory) {
    blocks().erase(static_cast<char*>(address));
    std::free(address);
  }
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock;
  answer(total, settings().bytes_per_gpu);
  return answer(free, settings().bytes_per_gpu - device_at(use_current_device()).bytes_in_use);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  Lock lock;
  if (auto error = check_capture_modes("cudaHostAlloc")) return error;
  *address = from_heap(bytes);
  if (!*address) return fail(cudaErrorMemoryAllocation);
  if (settings().has_real_memory) std::memset(*address, 0xff, bytes);
  pin(*address, bytes);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
  return cudaHostAlloc(address, bytes, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void* address) {
  Lock lock;
  if (!address) return cudaSuccess;
  if (auto error = unpin(address, "cudaFreeHost")) return error;
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  Lock lock;
  if (auto error = check_capture_modes("cudaHostRegister")) return error;
  pin(address, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  Lock lock;
  return unpin(address, "cudaHostUnregister");
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  return answer(on_device, on_host);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  Lock lock;
  *attributes = {};
  const auto block = block_at(address);
  if (!block || block->is_freed) return answer(&attributes->type, cudaMemoryTypeUnregistered);
  attributes->devicePointer = const_cast<void*>(address);
  if (block->device == Block::kPinned) {
    attributes->hostPointer = attributes->devicePointer;
    return answer(&attributes->type, cudaMemoryTypeHost);
  }
  attributes->device = block->device;
  return answer(&attributes->type, cudaMemoryTypeDevice);
}

// In the form of ONNX Runtime's external allocator, which takes the place of its arena.
void* mock_cuda_allocate(size_t bytes) {
  void* address;
  cudaMalloc(&address, bytes);
  return address;
}

void mock_cuda_release(void* address) { cudaFree(address); }

}  // extern "C"
}  // namespace mock
