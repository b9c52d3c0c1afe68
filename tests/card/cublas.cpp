// cuBLAS. The sizes that it is given are a count of FLOPs that owes nothing to the meter.
#include "card.h"

#include <cublasLt.h>
#include <cublas_v2.h>

constexpr cublasStatus_t OK = CUBLAS_STATUS_SUCCESS;

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasMath_t mode = CUBLAS_DEFAULT_MATH;
};

// cuBLASLt's descriptors are opaque blocks of memory, and these are kept in them.
struct Matrix {
  cudaDataType type;
  double rows, columns, batch;
};
static Matrix& matrix(cublasLtMatrixLayout_t layout) { return *reinterpret_cast<Matrix*>(layout); }

// About what a real H100 sustains, which is 70% of its datasheet's peaks.
static double flops_per_second(cudaDataType type, bool uses_tf32) {
  switch (type) {
    case CUDA_R_32F: return uses_tf32 ? 350e12 : 50e12;
    case CUDA_R_16F: case CUDA_R_16BF: return 700e12;
    case CUDA_R_8F_E4M3: case CUDA_R_8F_E5M2: case CUDA_R_8I: return 1400e12;
    default: return 50e12;
  }
}

static cublasStatus_t multiply(cudaStream_t stream, double products, cudaDataType type, bool uses_tf32) {
  double flops = 2 * products;
  launch(stream, "cublas " + std::to_string(long(flops)), flops / flops_per_second(type, uses_tf32), flops);
  return OK;
}

static cublasStatus_t multiply(cublasHandle_t handle, double products, cudaDataType type) {
  return multiply(handle->stream, products, type, (handle->mode & CUBLAS_TF32_TENSOR_OP_MATH) == CUBLAS_TF32_TENSOR_OP_MATH);
}

extern "C" {

cublasStatus_t cublasCreate(cublasHandle_t* handle) { return *handle = new cublasContext, OK; }
cublasStatus_t cublasDestroy(cublasHandle_t handle) { return delete handle, OK; }
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) { return handle->stream = stream, OK; }
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) { return handle->mode = mode, OK; }
cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* mode) { return *mode = handle->mode, OK; }
cublasStatus_t cublasGetPointerMode(cublasHandle_t, cublasPointerMode_t* mode) { return *mode = CUBLAS_POINTER_MODE_HOST, OK; }
cublasStatus_t cublasSetPointerMode(cublasHandle_t, cublasPointerMode_t) { return OK; }
cublasStatus_t cublasSetWorkspace(cublasHandle_t, void*, size_t) { return OK; }

cublasStatus_t cublasSdot(cublasHandle_t handle, int n, const float*, int, const float*, int, float*) { return multiply(handle, n, CUDA_R_32F); }

cublasStatus_t cublasSgemv(cublasHandle_t handle, cublasOperation_t, int m, int n, const float*, const float*, int, const float*, int,
                           const float*, float*, int) {
  return multiply(handle, 1.0 * m * n, CUDA_R_32F);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n, int k, const float*, const float*, int,
                           const float*, int, const float*, float*, int) {
  return multiply(handle, 1.0 * m * n * k, CUDA_R_32F);
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n, int k, const float*,
                                         const float*, int, long long, const float*, int, long long, const float*, float*, int, long long,
                                         int batch) {
  return multiply(handle, 1.0 * m * n * k * batch, CUDA_R_32F);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n, int k, const void*, const void*,
                            cudaDataType type, int, const void*, cudaDataType, int, const void*, void*, cudaDataType, int,
                            cublasComputeType_t, cublasGemmAlgo_t) {
  return multiply(handle, 1.0 * m * n * k, type);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n, int k, const void*,
                                          const void*, cudaDataType type, int, long long, const void*, cudaDataType, int, long long,
                                          const void*, void*, cudaDataType, int, long long, int batch, cublasComputeType_t, cublasGemmAlgo_t) {
  return multiply(handle, 1.0 * m * n * k * batch, type);
}

// cuBLASLt, which torch uses for a bias and for fp8.

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmul, cublasComputeType_t arithmetic, cudaDataType_t) {
  return *matmul = new cublasLtMatmulDescOpaque_t{{uint64_t(arithmetic)}}, OK;
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, const void*, size_t) { return OK; }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmul) { return delete matmul, OK; }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows, uint64_t columns, int64_t) {
  return matrix(*layout = new cublasLtMatrixLayoutOpaque_t) = {type, double(rows), double(columns), 1}, OK;
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t which, const void* value, size_t) {
  if (which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) matrix(layout).batch = *static_cast<const int*>(value);
  return OK;
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return delete layout, OK; }

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) { return *preference = new cublasLtMatmulPreferenceOpaque_t, OK; }
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t, const void*, size_t) { return OK; }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return delete preference, OK; }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t* algorithms, int* count) {
  return algorithms[0] = {}, *count = 1, OK;
}

// Transposed or not, each element of the left operand meets each column of the result once.
cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t matmul, const void*, const void*, cublasLtMatrixLayout_t left, const void*,
                              cublasLtMatrixLayout_t, const void*, const void*, cublasLtMatrixLayout_t, void*, cublasLtMatrixLayout_t result,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
  double products = matrix(left).rows * matrix(left).columns * matrix(result).columns * matrix(result).batch;
  return multiply(stream, products, matrix(left).type, matmul->data[0] == CUBLAS_COMPUTE_32F_FAST_TF32);
}
}
