// cuDNN's backend API. It has one engine, which supports everything and needs no workspace.
//
// A caller builds a chain of descriptors: tensors, operations, their graph, an engine, its
// configuration, and a plan. Each takes over the FLOPs of those that it is made from.
#include <cudnn.h>

#include <span>

#include "mock.h"

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

namespace mock {
namespace {

struct Descriptor {
  cudnnBackendDescriptorType_t type;
  int64_t flops = 0;
  std::vector<int64_t> shape = {};                      // of a tensor
  std::vector<int64_t> weights = {}, activations = {};  // the shapes of a convolution
  std::vector<const void*> tensors = {};                // of a variant pack
  const void* workspace = nullptr;
};

Descriptor& descriptor_of(const void* handle) {
  return *static_cast<Descriptor*>(const_cast<void*>(handle));
}

cudnnStatus_t as_dnn_status(cudaError_t error) {
  return error ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}

int64_t element_count(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (int64_t side : shape) count *= side;
  return count;
}

// Each of the forward pass's outputs is a dot product with one filter, and each backward pass
// does as much. A transposed convolution is the backward pass for the data.
int64_t convolution_flops(const Descriptor& operation) {
  return 2 * element_count(operation.activations) *
         element_count(std::span(operation.weights).subspan(1));
}

}  // namespace

extern "C" {

// PyTorch refuses a version that is older than its headers.
size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return CUDART_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int* value) {
  const int parts[] = {CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL};
  return as_dnn_status(answer(value, parts[part]));
}

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return status ? "refused by the mock" : "success";
}

void cudnnGetLastErrorString(char* text, size_t size) {
  if (size) *text = '\0';
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  use_current_device();
  if (check_capture_modes("cudnnCreate")) return CUDNN_STATUS_INTERNAL_ERROR;  // it allocates
  return as_dnn_status(answer(handle, new cudnnContext));
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return as_dnn_status(answer(&handle->stream, stream));
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  return as_dnn_status(answer(stream, handle->stream));
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* handle) {
  return as_dnn_status(answer(handle, cudnnBackendDescriptor_t(new Descriptor{type})));
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  delete static_cast<Descriptor*>(static_cast<void*>(handle));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t count,
                                       const void* values) {
  Descriptor& descriptor = descriptor_of(handle);
  const std::span numbers(static_cast<const int64_t*>(values), count);
  const std::span pointers(static_cast<const void* const*>(values), count);
  switch (name) {
    case CUDNN_ATTR_TENSOR_DIMENSIONS:
      descriptor.shape.assign(numbers.begin(), numbers.end());
      break;
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW:
      descriptor.weights = descriptor_of(pointers[0]).shape;
      break;
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY:
      descriptor.activations = descriptor_of(pointers[0]).shape;
      break;
    case CUDNN_ATTR_OPERATIONGRAPH_OPS:
    case CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH:
    case CUDNN_ATTR_ENGINE_OPERATION_GRAPH:
    case CUDNN_ATTR_ENGINECFG_ENGINE:
    case CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG:
      descriptor.flops = 0;
      for (const void* part : pointers) descriptor.flops += descriptor_of(part).flops;
      break;
    case CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS:
      descriptor.tensors.assign(pointers.begin(), pointers.end());
      break;
    case CUDNN_ATTR_VARIANT_PACK_WORKSPACE:
      descriptor.workspace = pointers[0];
      break;
    default:
      break;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  Lock lock;
  Descriptor& descriptor = descriptor_of(handle);
  if (!descriptor.weights.empty()) descriptor.flops = convolution_flops(descriptor);
  if (descriptor.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) ++counts().cudnn_plans;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(const cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t capacity,
                                       int64_t* count, void* values) {
  const bool wants_value = values && capacity > 0;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    // The caller brings a descriptor, to be filled in.
    if (wants_value)
      descriptor_of(*static_cast<void**>(values)).flops = descriptor_of(handle).flops;
    return as_dnn_status(answer(count, 1));
  }
  if (type ==
      CUDNN_TYPE_INT64) {  // the number of engines, an engine's index, or a workspace's size
    const bool is_engine_count = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
    if (wants_value) *static_cast<int64_t*>(values) = is_engine_count ? 1 : 0;
    return as_dnn_status(answer(count, 1));
  }
  if (type == CUDNN_TYPE_INT32) {  // an engine's shared memory
    if (wants_value) *static_cast<int32_t*>(values) = 0;
    return as_dnn_status(answer(count, 1));
  }
  return as_dnn_status(answer(count, 0));  // no knobs, and no notes
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant_pack) {
  Work work{Work::Kind::kKernel, "cuDNN", descriptor_of(plan).flops};
  for (const void* tensor : descriptor_of(variant_pack).tensors) work.uses("tensor", tensor);
  work.uses("workspace", descriptor_of(variant_pack).workspace);
  return as_dnn_status(launch(handle->stream, std::move(work)));
}

// For the stubs that imports.py writes: a launch of the older API, whose FLOPs are not counted.
cudnnStatus_t mock_cuda_cudnn_kernel(cudnnHandle_t handle) {
  return as_dnn_status(launch(handle->stream, {Work::Kind::kKernel, "cuDNN"}));
}

}  // extern "C"
}  // namespace mock
