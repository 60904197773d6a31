// Compiles only if our declarations of ONNX Runtime's C interface agree with its real header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "bindings/onnxruntime/api.h"

namespace ours = roiserve::ort;

// Structs have other names on our side, and enums are ints.
template <class T>
struct Erase {
  using Type =
      std::conditional_t<std::is_class_v<T>, void, std::conditional_t<std::is_enum_v<T>, int, T>>;
};
template <class T>
using Erased = typename Erase<std::remove_const_t<T>>::Type;
template <class T>
struct Erase<T*> {
  using Type = Erased<T>*;
};
template <>
struct Erase<const ours::Function*> {  // the table
  using Type = void*;
};
template <class Result, class... Arguments, bool NoExcept>
struct Erase<Result(Arguments...) noexcept(NoExcept)> {
  using Type = Erased<Result>(Erased<Arguments>...);
};

#define CHECK_ENTRY(slot, name, ...)                             \
  static_assert(offsetof(OrtApi, name) == slot * sizeof(void*)); \
  static_assert(                                                 \
      std::is_same_v<Erased<decltype(OrtApi::name)>, Erased<decltype(ours::name)::Pointer>>);
ROISERVE_ORT_ENTRIES(CHECK_ENTRY)

#define CHECK_FIELD(Struct, name)                                             \
  static_assert(offsetof(Ort##Struct, name) == offsetof(ours::Struct, name)); \
  static_assert(                                                              \
      std::is_same_v<Erased<decltype(Ort##Struct::name)>, Erased<decltype(ours::Struct::name)>>)
CHECK_FIELD(ApiBase, GetApi);
CHECK_FIELD(ApiBase, GetVersionString);
CHECK_FIELD(CustomOp, version);
CHECK_FIELD(CustomOp, GetName);
CHECK_FIELD(CustomOp, GetExecutionProviderType);
CHECK_FIELD(CustomOp, GetInputType);
CHECK_FIELD(CustomOp, GetInputTypeCount);
CHECK_FIELD(CustomOp, GetOutputType);
CHECK_FIELD(CustomOp, GetOutputTypeCount);
CHECK_FIELD(CustomOp, KernelDestroy);
CHECK_FIELD(CustomOp, GetInputCharacteristic);
CHECK_FIELD(CustomOp, GetOutputCharacteristic);
CHECK_FIELD(CustomOp, GetInputMemoryType);
CHECK_FIELD(CustomOp, GetVariadicInputMinArity);
CHECK_FIELD(CustomOp, GetVariadicInputHomogeneity);
CHECK_FIELD(CustomOp, GetVariadicOutputMinArity);
CHECK_FIELD(CustomOp, GetVariadicOutputHomogeneity);
CHECK_FIELD(CustomOp, CreateKernelV2);
CHECK_FIELD(CustomOp, KernelComputeV2);
static_assert(offsetof(OrtCustomOp, ReleaseAliasMap) == offsetof(ours::CustomOp, ReleaseAliasMap));

#define CHECK_VALUE(theirs, name) static_assert(int(theirs) == int(ours::name))
CHECK_VALUE(ORT_INVALID_ARGUMENT, kInvalidArgument);
CHECK_VALUE(ORT_RUNTIME_EXCEPTION, kRuntimeException);
CHECK_VALUE(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, kFloat);
CHECK_VALUE(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, kInt32);
CHECK_VALUE(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, kInt64);
CHECK_VALUE(INPUT_OUTPUT_REQUIRED, kRequired);
CHECK_VALUE(INPUT_OUTPUT_OPTIONAL, kOptional);
CHECK_VALUE(INPUT_OUTPUT_VARIADIC, kVariadic);
CHECK_VALUE(OrtMemTypeDefault, kProvidersMemory);
