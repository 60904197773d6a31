#include "bindings/onnxruntime/node.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <utility>

namespace roiserve::ort {
namespace {

void require_attribute(Status* status, const char* name, const char* type) {
  if (!status) return;
  ReleaseStatus(status);
  throw std::invalid_argument(std::string("needs the attribute ") + name + ", of type " + type);
}

template <class T, class Getter>
std::vector<T> list_attribute(Getter get, const NodeInfo* info, const char* name,
                              const char* type) {
  size_t size = 0;
  require_attribute(get(info, name, nullptr, &size), name, type);
  std::vector<T> values(size);
  require_attribute(get(info, name, values.data(), &size), name, type);
  return values;
}

void require_between(const char* name, int64_t value, int64_t least, int64_t most) {
  require(least <= value && value <= most,
          std::string(name) + " must be from " + std::to_string(least) + " to " +
              std::to_string(most) + ", not " + std::to_string(value));
}

template <class Sizes>
std::string shape_text(const Sizes& sizes) {
  std::string text;
  for (const Tensor::Size size : sizes) {
    text += text.empty() ? "" : ", ";
    text += size.index() == 0 ? std::to_string(std::get<0>(size)) : std::get<1>(size);
  }
  return "[" + text + "]";
}

// ONNX Runtime's pool hands out single indices, cannot be nested, and lets no exception through.
void run_on_session_threads(const void* context, int64_t count, cpu::Threads::Range range,
                            void* closure) {
  static thread_local bool nested = false;
  static const int64_t most_ranges = greater(1u, std::thread::hardware_concurrency());
  if (nested) return range(0, count, closure);

  const int64_t ranges = lesser(count, most_ranges);
  std::atomic<bool> failed = false;
  auto run_range = [&](int64_t index) {
    nested = true;
    try {
      range(count * index / ranges, count * (index + 1) / ranges, closure);
    } catch (...) {
      failed = true;
    }
    nested = false;
  };
  const auto call = [](void* self, size_t index) {
    (*static_cast<decltype(run_range)*>(self))(index);
  };
  check(KernelContext_ParallelFor(static_cast<const Context*>(context), +call, ranges, 0,
                                  &run_range));
  if (failed) throw std::bad_alloc();  // the only way in which a kernel throws
}

}  // namespace

void check(Status* status) {
  if (!status) return;
  const std::runtime_error error(GetErrorMessage(status));
  ReleaseStatus(status);
  throw error;
}

float Attributes::number(const char* name) const {
  float value = 0;
  require_attribute(KernelInfoGetAttribute_float(info_, name, &value), name, "float");
  require(value == value, std::string(name) + " must be a number, not NaN");
  return value;
}

float Attributes::non_negative(const char* name) const {
  const float value = number(name);
  require(value >= 0, std::string(name) + " must be at least 0");
  return value;
}

float Attributes::positive(const char* name) const {
  const float value = number(name);
  require(value > 0 && value < 0x1p31f, std::string(name) + " must be above 0 and below 2**31");
  return value;
}

std::vector<float> Attributes::numbers(const char* name) const {
  return list_attribute<float>(KernelInfoGetAttributeArray_float, info_, name, "floats");
}

int Attributes::integer(const char* name, int64_t least, int64_t most) const {
  int64_t value = 0;
  require_attribute(KernelInfoGetAttribute_int64(info_, name, &value), name, "int");
  require_between(name, value, least, most);
  return int(value);
}

Extent Attributes::grid(const char* name, int least) const {
  const auto sizes =
      list_attribute<int64_t>(KernelInfoGetAttributeArray_int64, info_, name, "ints");
  require(sizes.size() == 2, std::string(name) + " must be [height, width]");
  for (const int64_t size : sizes) require_between(name, size, least, kMaxGrid);
  return {int(sizes[0]), int(sizes[1])};
}

// The allocator reuses memory in stream order, so the queued work is still safe.
Call::~Call() {
  for (void* memory : on_device_) {
    if (Status* status = AllocatorFree(allocator_, memory)) ReleaseStatus(status);
  }
  if (allocator_) ReleaseAllocator(allocator_);
}

size_t Call::input_count() const {
  size_t count = 0;
  check(KernelContext_GetInputCount(context_, &count));
  return count;
}

Tensor Call::input(size_t index, const std::string& name,
                   std::initializer_list<Tensor::Size> shape) {
  const Value* value = nullptr;
  if (index < input_count()) check(KernelContext_GetInput(context_, index, &value));
  if (!value) return {};

  TensorInfo* raw_info = nullptr;
  check(GetTensorTypeAndShape(value, &raw_info));
  const std::unique_ptr<TensorInfo, decltype(ReleaseTensorTypeAndShapeInfo)> info(raw_info);
  size_t rank = 0;
  check(GetDimensionsCount(info.get(), &rank));
  Tensor tensor{nullptr, std::vector<int64_t>(rank), true};
  check(GetDimensions(info.get(), tensor.shape.data(), rank));
  check(GetTensorMutableData(const_cast<Value*>(value), &tensor.data));

  const auto fits = [](int64_t size, Tensor::Size wanted) {
    return wanted.index() == 1 || std::get<0>(wanted) == size;
  };
  if (!std::ranges::equal(tensor.shape, shape, fits)) {
    throw std::invalid_argument(name + " must have shape " + shape_text(shape) + ", not " +
                                shape_text(tensor.shape));
  }
  return tensor;
}

Tensor Call::output(size_t index, std::vector<int64_t> shape) {
  Value* value = nullptr;
  check(KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  require(value, "output " + std::to_string(index) + " needs a name");
  Tensor tensor{nullptr, std::move(shape), true};
  check(GetTensorMutableData(value, &tensor.data));
  check(GetTensorMemoryInfo(value, &memory_));
  return tensor;
}

cpu::Threads Call::threads() const { return {run_on_session_threads, context_}; }

cuda::Stream Call::stream() {
  cuda::Stream stream{0, nullptr, [this](size_t bytes) { return allocate(bytes); }};
  check(MemoryInfoGetId(memory_, &stream.device));
  check(KernelContext_GetGPUComputeStream(context_, &stream.handle));
  return stream;
}

void* Call::allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  if (!on_cuda_) return on_host_.emplace_back(bytes).data();
  if (!allocator_) check(KernelContext_GetAllocator(context_, memory_, &allocator_));
  void* memory = nullptr;
  check(KernelContext_GetScratchBuffer(context_, memory_, bytes, &memory));
  return on_device_.emplace_back(memory);
}

}  // namespace roiserve::ort
