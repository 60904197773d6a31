// cuBLAS and cuBLASLt. A product is one launch, of 2mnk FLOPs for each matrix of its batch.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <cstring>

#include "mock.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
  cublasMath_t math_mode = CUBLAS_DEFAULT_MATH;
};

namespace mock {
namespace {

struct MatrixLayout {
  int64_t rows, columns;
  int32_t batch = 1;
};

MatrixLayout& layout_of(cublasLtMatrixLayout_t layout) {
  return *reinterpret_cast<MatrixLayout*>(layout);
}

cublasStatus_t as_blas_status(cudaError_t error) {
  return error ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t multiply(const cublasContext& context, int64_t m, int64_t n, int64_t k,
                        int64_t batch, std::initializer_list<const void*> matrices) {
  Work work{.kind = Work::Kind::kKernel, .name = "cuBLAS", .gemm_flops = 2 * m * n * k * batch};
  work.uses("workspace", context.workspace);
  for (const void* matrix : matrices) work.uses("matrix", matrix);
  return as_blas_status(launch(context.stream, std::move(work)));
}

}  // namespace

extern "C" {

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  use_current_device();
  if (check_capture_modes("cublasCreate")) return CUBLAS_STATUS_NOT_INITIALIZED;  // it allocates
  return as_blas_status(answer(handle, new cublasContext));
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->workspace = nullptr;  // as cuBLAS does
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t) {
  return as_blas_status(answer(&handle->workspace, workspace));
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return as_blas_status(answer(&handle->math_mode, mode));
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* mode) {
  return as_blas_status(answer(mode, handle->math_mode));
}

cublasStatus_t cublasGetPointerMode(cublasHandle_t, cublasPointerMode_t* mode) {
  return as_blas_status(answer(mode, CUBLAS_POINTER_MODE_HOST));
}

const char* cublasGetStatusName(cublasStatus_t) { return "refused by the mock"; }
const char* cublasGetStatusString(cublasStatus_t status) { return cublasGetStatusName(status); }

cublasStatus_t cublasSgemv(cublasHandle_t handle, cublasOperation_t, int m, int n, const float*,
                           const float* a, int, const float* x, int, const float*, float* y, int) {
  return multiply(*handle, m, 1, n, 1, {a, x, y});
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m,
                           int n, int k, const float*, const float* a, int, const float* b, int,
                           const float*, float* c, int) {
  return multiply(*handle, m, n, k, 1, {a, b, c});
}

cublasStatus_t cublasDgemm(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m,
                           int n, int k, const double*, const double* a, int, const double* b, int,
                           const double*, double* c, int) {
  return multiply(*handle, m, n, k, 1, {a, b, c});
}

cublasStatus_t cublasSgemmEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m,
                             int n, int k, const float*, const void* a, cudaDataType, int,
                             const void* b, cudaDataType, int, const float*, void* c, cudaDataType,
                             int) {
  return multiply(*handle, m, n, k, 1, {a, b, c});
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m,
                            int n, int k, const void*, const void* a, cudaDataType, int,
                            const void* b, cudaDataType, int, const void*, void* c, cudaDataType,
                            int, cublasComputeType_t, cublasGemmAlgo_t) {
  return multiply(*handle, m, n, k, 1, {a, b, c});
}

cublasStatus_t cublasSgemmBatched(cublasHandle_t handle, cublasOperation_t, cublasOperation_t,
                                  int m, int n, int k, const float*, const float* const a[], int,
                                  const float* const b[], int, const float*, float* const c[], int,
                                  int batch) {
  return multiply(*handle, m, n, k, batch, {a, b, c});
}

cublasStatus_t cublasGemmBatchedEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t,
                                   int m, int n, int k, const void*, const void* const a[],
                                   cudaDataType, int, const void* const b[], cudaDataType, int,
                                   const void*, void* const c[], cudaDataType, int, int batch,
                                   cublasComputeType_t, cublasGemmAlgo_t) {
  return multiply(*handle, m, n, k, batch, {a, b, c});
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t,
                                         cublasOperation_t, int m, int n, int k, const float*,
                                         const float* a, int, long long, const float* b, int,
                                         long long, const float*, float* c, int, long long,
                                         int batch) {
  return multiply(*handle, m, n, k, batch, {a, b, c});
}

cublasStatus_t cublasDgemmStridedBatched(cublasHandle_t handle, cublasOperation_t,
                                         cublasOperation_t, int m, int n, int k, const double*,
                                         const double* a, int, long long, const double* b, int,
                                         long long, const double*, double* c, int, long long,
                                         int batch) {
  return multiply(*handle, m, n, k, batch, {a, b, c});
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t,
                                          cublasOperation_t, int m, int n, int k, const void*,
                                          const void* a, cudaDataType, int, long long,
                                          const void* b, cudaDataType, int, long long, const void*,
                                          void* c, cudaDataType, int, long long, int batch,
                                          cublasComputeType_t, cublasGemmAlgo_t) {
  return multiply(*handle, m, n, k, batch, {a, b, c});
}

// For the stubs that imports.py writes: a launch whose FLOPs are not counted.
cublasStatus_t mock_cuda_cublas_kernel(cublasHandle_t handle) {
  return multiply(*handle, 0, 0, 0, 0, {});
}

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType,
                                          uint64_t rows, uint64_t columns, int64_t) {
  auto* made = new MatrixLayout{int64_t(rows), int64_t(columns)};
  return as_blas_status(answer(layout, reinterpret_cast<cublasLtMatrixLayout_t>(made)));
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  delete reinterpret_cast<MatrixLayout*>(layout);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t) {
  if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) {
    std::memcpy(&layout_of(layout).batch, value, sizeof(int32_t));
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  results[0] = {};
  return as_blas_status(answer(count, 1));
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t, const void*, const void* c,
                              cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t*, void* workspace, size_t,
                              cudaStream_t stream) {
  const auto [m, n, batch] = layout_of(d_layout);
  // A has m * k entries, whether or not it is transposed.
  const int64_t k = m ? layout_of(a_layout).rows * layout_of(a_layout).columns / m : 0;
  return multiply({stream, workspace}, m, n, k, batch, {a, b, c, d});
}

}  // extern "C"
}  // namespace mock
