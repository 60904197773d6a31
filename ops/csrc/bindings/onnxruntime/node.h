// What an operator sees of ONNX Runtime: a node's attributes, and then each call's tensors.
// A fault in either throws `std::invalid_argument`, which names it.
#pragma once

#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "bindings/onnxruntime/api.h"
#include "cpu/kernels.h"
#include "cuda/kernels.h"

namespace roiserve::ort {

// Releases a status, and throws if it is an error.
void check(Status* status);

inline void require(bool holds, const std::string& fault) {
  if (!holds) throw std::invalid_argument(fault);
}

// Every attribute is required: the interface cannot tell a missing one from one of the wrong type.
class Attributes {
 public:
  explicit Attributes(const NodeInfo* info) : info_(info) {}

  float number(const char* name) const;  // never NaN
  float non_negative(const char* name) const;
  float positive(const char* name) const;
  std::vector<float> numbers(const char* name) const;
  int integer(const char* name, int64_t least, int64_t most) const;
  Extent grid(const char* name, int least = 1) const;

 private:
  const NodeInfo* info_;
};

struct Tensor {
  // A name stands for an axis of any size.
  using Size = std::variant<int64_t, const char*>;

  void* data = nullptr;
  std::vector<int64_t> shape;
  bool present = false;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

class Call {
 public:
  Call(Context* context, bool on_cuda) : context_(context), on_cuda_(on_cuda) {}
  Call(const Call&) = delete;
  ~Call();

  size_t input_count() const;
  Tensor input(size_t index, const std::string& name, std::initializer_list<Tensor::Size> shape);
  Tensor output(size_t index, std::vector<int64_t> shape);

  // Memory where the tensors are, for this call's work.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }

  // Calls `kernel` with a `cpu::Threads` or a `cuda::Stream`. Ask for an output first.
  template <class Kernel>
  void run(Kernel kernel) {
#ifdef ROISERVE_CUDA
    if (on_cuda_) return kernel(stream());
#endif
    kernel(threads());
  }

 private:
  cpu::Threads threads() const;
  cuda::Stream stream();
  void* allocate(size_t bytes);

  Context* context_;
  bool on_cuda_;
  const MemoryInfo* memory_ = nullptr;
  Allocator* allocator_ = nullptr;
  std::vector<void*> on_device_;
  std::vector<std::vector<std::byte>> on_host_;
};

using Kernel = std::function<void(Call&)>;

struct Operator {
  struct Input {
    ElementType type;
    Presence presence = kRequired;
  };

  const char* name;
  std::vector<Input> inputs;
  std::vector<ElementType> outputs;
  Kernel (*create)(const Attributes&);
};

std::vector<Operator> convolution_operators();
std::vector<Operator> pooling_operators();
std::vector<Operator> selection_operators();

}  // namespace roiserve::ort
