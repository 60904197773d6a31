// The little that we use of ONNX Runtime's stable C interface. No wheel carries its headers, so
// this declares the same layout; `make check-ort-api` compares it with the real one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace roiserve::ort {

constexpr uint32_t kApiVersion = 18;

struct Allocator;
struct Context;
struct Domain;
struct MemoryInfo;
struct NodeInfo;
struct SessionOptions;
struct Status;
struct TensorInfo;
struct Value;

enum Code { kInvalidArgument = 2, kRuntimeException = 6 };
enum ElementType { kFloat = 1, kInt32 = 6, kInt64 = 7 };
enum Presence { kRequired = 0, kOptional = 1, kVariadic = 2 };
enum MemoryType { kProvidersMemory = 0 };

using Function = void (*)();

struct ApiBase {
  const Function* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  Function CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  ElementType (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  ElementType (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  Function KernelCompute;
  void (*KernelDestroy)(void* kernel);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  MemoryType (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const Function* api, const NodeInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, Context*);
  Function InferOutputShapeFn;
  Function GetStartVersion, GetEndVersion;
  Function GetMayInplace, ReleaseMayInplace, GetAliasMap, ReleaseAliasMap;
};

// Set when the library is registered.
inline const Function* table = nullptr;

template <int Slot, class Signature>
struct Entry {
  using Pointer = Signature*;

  template <class... Arguments>
  auto operator()(Arguments... arguments) const {
    return reinterpret_cast<Pointer>(table[Slot])(arguments...);
  }
};

// clang-format off
#define ROISERVE_ORT_ENTRIES(X) \
  X(0, CreateStatus, Status*(Code, const char*)) \
  X(2, GetErrorMessage, const char*(const Status*)) \
  X(26, CreateCustomOpDomain, Status*(const char*, Domain**)) \
  X(27, CustomOpDomain_Add, Status*(Domain*, const CustomOp*)) \
  X(28, AddCustomOpDomain, Status*(SessionOptions*, Domain*)) \
  X(51, GetTensorMutableData, Status*(Value*, void**)) \
  X(61, GetDimensionsCount, Status*(const TensorInfo*, size_t*)) \
  X(62, GetDimensions, Status*(const TensorInfo*, int64_t*, size_t)) \
  X(65, GetTensorTypeAndShape, Status*(const Value*, TensorInfo**)) \
  X(72, MemoryInfoGetId, Status*(const MemoryInfo*, int*)) \
  X(76, AllocatorFree, Status*(Allocator*, void*)) \
  X(85, KernelInfoGetAttribute_float, Status*(const NodeInfo*, const char*, float*)) \
  X(86, KernelInfoGetAttribute_int64, Status*(const NodeInfo*, const char*, int64_t*)) \
  X(88, KernelContext_GetInputCount, Status*(const Context*, size_t*)) \
  X(90, KernelContext_GetInput, Status*(const Context*, size_t, const Value**)) \
  X(91, KernelContext_GetOutput, Status*(Context*, size_t, const int64_t*, size_t, Value**)) \
  X(93, ReleaseStatus, void(Status*)) \
  X(99, ReleaseTensorTypeAndShapeInfo, void(TensorInfo*)) \
  X(132, ReleaseAllocator, void(Allocator*)) \
  X(162, KernelInfoGetAttributeArray_float, Status*(const NodeInfo*, const char*, float*, size_t*)) \
  X(163, KernelInfoGetAttributeArray_int64, Status*(const NodeInfo*, const char*, int64_t*, size_t*)) \
  X(193, KernelContext_GetGPUComputeStream, Status*(const Context*, void**)) \
  X(194, GetTensorMemoryInfo, Status*(const Value*, const MemoryInfo**)) \
  X(253, KernelContext_GetAllocator, Status*(const Context*, const MemoryInfo*, Allocator**)) \
  X(274, KernelContext_ParallelFor, Status*(const Context*, void (*)(void*, size_t), size_t, size_t, void*)) \
  X(277, KernelContext_GetScratchBuffer, Status*(const Context*, const MemoryInfo*, size_t, void**))
// clang-format on

#define ROISERVE_DECLARE(slot, name, ...) inline constexpr Entry<slot, __VA_ARGS__> name;
ROISERVE_ORT_ENTRIES(ROISERVE_DECLARE)
#undef ROISERVE_DECLARE

}  // namespace roiserve::ort
