// cuBLASLt as its header and manual describe it: column-major, D = epilogue(alpha A B + beta C).

#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <numbers>
#include <vector>

#include "cuda_on_host/emulation.hpp"
#include "cuda_on_host/memory.hpp"
#include "cuda_on_host/streams.hpp"

namespace lockstep::emulation {
namespace {

struct Layout {
  cudaDataType type;
  Index rows;
  Index cols;
  Index ld;
  std::int32_t batches = 1;
  std::int64_t batch_stride = 0;

  Index element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
  Index bytes() const {
    return ((batches - 1) * batch_stride + (cols - 1) * ld + rows) * element_bytes();
  }
  Index at(Index batch, Index row, Index col) const {
    return batch * batch_stride + col * ld + row;
  }

  float get(const void* data, Index index) const {
    if (type == CUDA_R_16BF)
      return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
    if (type == CUDA_R_16F) return __half2float(static_cast<const __half*>(data)[index]);
    return static_cast<const float*>(data)[index];
  }

  void put(void* data, Index index, float value) const {
    if (type == CUDA_R_16BF) static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
    if (type == CUDA_R_16F) static_cast<__half*>(data)[index] = __float2half_rn(value);
    if (type == CUDA_R_32F) static_cast<float*>(data)[index] = value;
  }

  bool operator==(const Layout&) const = default;
};

struct Operation {
  cublasComputeType_t compute;
  std::int32_t transpose_a = CUBLAS_OP_N;
  std::int32_t transpose_b = CUBLAS_OP_N;
  std::uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void* bias = nullptr;
  void* aux = nullptr;
  std::int64_t aux_ld = 0;

  bool has(cublasLtEpilogue_t part) const { return (epilogue & part) == part; }
  bool has_bias_gradient() const {
    return has(CUBLASLT_EPILOGUE_BGRADA) || has(CUBLASLT_EPILOGUE_BGRADB);
  }
  bool has_aux() const { return has(CUBLASLT_EPILOGUE_GELU_AUX) || has(CUBLASLT_EPILOGUE_DGELU); }
};

/// It travels inside the algorithm that the heuristic returns, which then holds the caller to it.
struct Preference {
  std::uint64_t workspace_bytes = 0;
  std::uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<std::uint32_t, 4> alignments{256, 256, 256, 256};
  std::uint16_t cluster_shape = CUBLASLT_CLUSTER_SHAPE_2x1x1;
};

struct Product {
  Operation operation;
  Layout a, b, c, d;

  Index depth() const { return operation.transpose_a == CUBLAS_OP_T ? a.rows : a.cols; }
  Index bias_bytes() const {
    if (!operation.has(CUBLASLT_EPILOGUE_BIAS) && !operation.has_bias_gradient()) return 0;
    return (operation.has(CUBLASLT_EPILOGUE_BGRADB) ? d.cols : d.rows) * d.element_bytes();
  }
  Layout aux() const { return {d.type, d.rows, d.cols, operation.aux_ld}; }

  cublasStatus_t validity() const {
    const bool a_fits = (operation.transpose_a == CUBLAS_OP_T ? a.cols : a.rows) == d.rows;
    const bool b_fits = operation.transpose_b == CUBLAS_OP_T
                            ? b.rows == d.cols && b.cols == depth()
                            : b.cols == d.cols && b.rows == depth();
    const bool batches_fit =
        a.batches == d.batches && b.batches == d.batches && c.batches == d.batches;
    const bool aux_fits =
        !operation.has_aux() ||
        (operation.aux != nullptr && operation.aux_ld % 8 == 0 && operation.aux_ld >= d.rows);
    const bool bias_fits = bias_bytes() == 0 || operation.bias != nullptr;
    if (!a_fits || !b_fits || c.rows != d.rows || c.cols != d.cols || !batches_fit || !aux_fits ||
        !bias_fits)
      return CUBLAS_STATUS_INVALID_VALUE;

    const bool types_fit =
        a.type == b.type && c.type == d.type && (d.type == a.type || d.type == CUDA_R_32F);
    const bool compute_fits = operation.compute == CUBLAS_COMPUTE_32F || a.type == CUDA_R_32F;
    const bool form_fits =
        !operation.has_bias_gradient() ||
        (operation.transpose_a == CUBLAS_OP_N && operation.transpose_b == CUBLAS_OP_T);
    return types_fit && compute_fits && form_fits ? CUBLAS_STATUS_SUCCESS
                                                  : CUBLAS_STATUS_NOT_SUPPORTED;
  }
};

/// op(matrix) of one batch, dense and column-major.
std::vector<float> operand_of(const Layout& layout, const void* data, Index batch, bool transposed,
                              bool tf32) {
  std::vector<float> dense(layout.rows * layout.cols);
  for (Index col = 0; col < layout.cols; ++col) {
    for (Index row = 0; row < layout.rows; ++row) {
      float value = layout.get(data, layout.at(batch, row, col));
      if (tf32) value = std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) >> 13 << 13);
      dense[transposed ? row * layout.cols + col : col * layout.rows + row] = value;
    }
  }
  return dense;
}

/// The ranges have been checked, and this loop is most of the tests' arithmetic.
[[gnu::no_sanitize("address", "undefined")]] void add_multiple(float* sums, const float* terms,
                                                               float factor, Index count) {
  for (Index i = 0; i < count; ++i) sums[i] += terms[i] * factor;
}

double gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

struct Call {
  Product product;
  float alpha, beta;
  const void *a, *b, *c;
  void* d;
  /// Split-K in the output's type, which a preference has to rule out.
  bool rounds_partial_sums;
  bool corrupts;

  void run() const {
    map_all();
    const Operation& operation = product.operation;
    const Index rows = product.d.rows;
    const Index depth = product.depth();
    const bool tf32 = operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    for (Index batch = 0; batch < product.d.batches; ++batch) {
      const auto left = operand_of(product.a, a, batch, operation.transpose_a == CUBLAS_OP_T, tf32);
      const auto right =
          operand_of(product.b, b, batch, operation.transpose_b == CUBLAS_OP_T, tf32);
      if (operation.has(CUBLASLT_EPILOGUE_BGRADA)) sum_over_depth(left, rows, 1, rows);
      if (operation.has(CUBLASLT_EPILOGUE_BGRADB)) sum_over_depth(right, product.d.cols, depth, 1);
      for (Index col = 0; col < product.d.cols; ++col) {
        std::vector<float> sums(rows);
        for (Index k = 0; k < depth; ++k) {
          add_multiple(sums.data(), &left[k * rows], right[col * depth + k], rows);
          if (rounds_partial_sums && k == depth / 2) {
            for (float& sum : sums) sum = rounded(sum);
          }
        }
        for (Index row = 0; row < rows; ++row) finish(sums[row], batch, row, col);
      }
    }
  }

  /// It replaces what is there, whatever beta is.
  void sum_over_depth(const std::vector<float>& operand, Index count, Index step,
                      Index depth_step) const {
    for (Index i = 0; i < count; ++i) {
      float sum = 0;
      for (Index k = 0; k < product.depth(); ++k) sum += operand[i * step + k * depth_step];
      product.d.put(product.operation.bias, i, sum);
    }
  }

  void write_zeros() const {
    map_all();
    std::memset(d, 0, product.d.bytes());
    const Operation& operation = product.operation;
    if (operation.has(CUBLASLT_EPILOGUE_GELU_AUX))
      std::memset(operation.aux, 0, product.aux().bytes());
    if (operation.has_bias_gradient()) std::memset(operation.bias, 0, product.bias_bytes());
  }

  float rounded(float sum) const {
    float stored = 0;
    product.d.put(&stored, 0, sum);
    return product.d.get(&stored, 0);
  }

  void finish(float sum, Index batch, Index row, Index col) const {
    const Operation& operation = product.operation;
    double value = alpha * sum;
    if (beta != 0) value += beta * product.c.get(c, product.c.at(batch, row, col));
    // On some GPUs the epilogue is a second kernel, which reads what the first has stored.
    value = rounded(static_cast<float>(value));
    if (operation.has(CUBLASLT_EPILOGUE_BIAS)) value += product.d.get(operation.bias, row);
    const Index in_aux = product.aux().at(0, row, col);
    if (operation.has(CUBLASLT_EPILOGUE_GELU_AUX))
      product.d.put(operation.aux, in_aux, static_cast<float>(value));
    if (operation.has(CUBLASLT_EPILOGUE_GELU)) value = gelu(value);
    if (operation.has(CUBLASLT_EPILOGUE_DGELU)) {
      const double x = product.d.get(operation.aux, in_aux);
      value *= (gelu(x + 1e-5) - gelu(x - 1e-5)) / 2e-5;
    }
    product.d.put(d, product.d.at(batch, row, col),
                  static_cast<float>(corrupts && row == 0 ? 0 : value));
  }
};

template <class Field>
cublasStatus_t set(Field& field, const void* value, std::size_t bytes) {
  if (value == nullptr || bytes != sizeof field) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(static_cast<void*>(&field), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Object, class Handle>
Object& as(Handle handle) {
  return *reinterpret_cast<Object*>(handle);
}

template <class Object, class Handle>
cublasStatus_t create(Handle* handle, const Object& object) {
  *handle = reinterpret_cast<Handle>(new Object(object));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Object, class Handle>
cublasStatus_t destroy(Handle handle) {
  delete &as<Object>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

bool is_aligned(const void* data, std::uintptr_t alignment) {
  return reinterpret_cast<std::uintptr_t>(data) % alignment == 0;
}

void check_memory(const Call& call, const void* workspace, Index workspace_bytes,
                  cudaStream_t stream) {
  const Product& product = call.product;
  const Operation& operation = product.operation;
  const auto on_device = [](const void* data, Index bytes) {
    return holds(Space::device, data, bytes);
  };
  if (!on_device(call.a, product.a.bytes()) || !on_device(call.b, product.b.bytes()) ||
      !on_device(call.d, product.d.bytes()) ||
      (call.beta != 0 && !on_device(call.c, product.c.bytes())) ||
      (workspace_bytes > 0 && !on_device(workspace, workspace_bytes)) ||
      (operation.has_aux() && !on_device(operation.aux, product.aux().bytes())) ||
      (product.bias_bytes() > 0 && !on_device(operation.bias, product.bias_bytes()))) {
    die("an operand of a product is not all in device memory");
  }
  if (call.d == call.a || call.d == call.b) die("a product writes over its own factor");
  static std::map<const void*, cudaStream_t> users;
  if (workspace != nullptr && users.try_emplace(workspace, stream).first->second != stream)
    die("two streams share a workspace");
}

}  // namespace
}  // namespace lockstep::emulation

using namespace lockstep;
using namespace lockstep::emulation;

// NOLINTBEGIN(readability-identifier-naming): cuBLASLt's header names these.

cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) { return create(lightHandle, 0); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) { return destroy<int>(lightHandle); }
std::size_t cublasLtGetVersion() { return 0; }

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "invalid value";
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* matLayout, cudaDataType type,
                                          std::uint64_t rows, std::uint64_t cols, std::int64_t ld) {
  if (ld < static_cast<Index>(rows)) return CUBLAS_STATUS_INVALID_VALUE;
  return create(matLayout, Layout{type, static_cast<Index>(rows), static_cast<Index>(cols), ld});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
  return destroy<Layout>(matLayout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr,
                                                const void* buf, std::size_t sizeInBytes) {
  switch (attr) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT:
      return set(as<Layout>(matLayout).batches, buf, sizeInBytes);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
      return set(as<Layout>(matLayout).batch_stride, buf, sizeInBytes);
    default: die("this attribute of a layout is not emulated");
  }
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmulDesc,
                                        cublasComputeType_t computeType, cudaDataType_t scaleType) {
  if (computeType != CUBLAS_COMPUTE_32F && computeType != CUBLAS_COMPUTE_32F_FAST_TF32)
    die("only fp32 accumulation is emulated");
  return scaleType == CUDA_R_32F ? create(matmulDesc, Operation{computeType})
                                 : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
  return destroy<Operation>(matmulDesc);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void* buf,
                                              std::size_t sizeInBytes) {
  auto& operation = as<Operation>(matmulDesc);
  switch (attr) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return set(operation.transpose_a, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return set(operation.transpose_b, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return set(operation.epilogue, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return set(operation.bias, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER: return set(operation.aux, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD: return set(operation.aux_ld, buf, sizeInBytes);
    default: die("this attribute of a product is not emulated");
  }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* pref) {
  return create(pref, Preference{});
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
  return destroy<Preference>(pref);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void* buf, std::size_t sizeInBytes) {
  auto& preference = as<Preference>(pref);
  switch (attr) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
      return set(preference.workspace_bytes, buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
      return set(preference.reduction_schemes, buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
      return set(preference.alignments[0], buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
      return set(preference.alignments[1], buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
      return set(preference.alignments[2], buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
      return set(preference.alignments[3], buf, sizeInBytes);
    default: die("this preference is not emulated");
  }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*lightHandle*/, cublasLtMatmulDesc_t operationDesc,
    cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc,
    cublasLtMatrixLayout_t Ddesc, cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t* heuristicResultsArray, int* returnAlgoCount) {
  if (requestedAlgoCount < 1) return CUBLAS_STATUS_INVALID_VALUE;
  *returnAlgoCount = 0;
  const Product product{as<Operation>(operationDesc), as<Layout>(Adesc), as<Layout>(Bdesc),
                        as<Layout>(Cdesc), as<Layout>(Ddesc)};
  if (product.validity() != CUBLAS_STATUS_SUCCESS) return product.validity();
  if (faults().no_epilogues && product.operation.epilogue != CUBLASLT_EPILOGUE_DEFAULT)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  *heuristicResultsArray = {};
  static_assert(sizeof(Preference) <= sizeof(cublasLtMatmulAlgo_t));
  Preference chosen = as<Preference>(preference);
  if (faults().old_bias_gradient_kernels && product.operation.has_bias_gradient())
    chosen.cluster_shape = CUBLASLT_CLUSTER_SHAPE_AUTO;
  std::memcpy(&heuristicResultsArray->algo, &chosen, sizeof chosen);
  *returnAlgoCount = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algo,
                                                    cublasLtMatmulAlgoConfigAttributes_t attr,
                                                    void* buf, std::size_t sizeInBytes,
                                                    std::size_t* sizeWritten) {
  if (attr != CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID)
    die("this attribute of an algorithm is not emulated");
  Preference chosen;
  std::memcpy(static_cast<void*>(&chosen), algo, sizeof chosen);
  if (sizeInBytes != sizeof chosen.cluster_shape) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(buf, &chosen.cluster_shape, *sizeWritten = sizeInBytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*lightHandle*/, cublasLtMatmulDesc_t computeDesc,
                              const void* alpha, const void* A, cublasLtMatrixLayout_t Adesc,
                              const void* B, cublasLtMatrixLayout_t Bdesc, const void* beta,
                              const void* C, cublasLtMatrixLayout_t Cdesc, void* D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, std::size_t workspaceSizeInBytes,
                              cudaStream_t stream) {
  const Product product{as<Operation>(computeDesc), as<Layout>(Adesc), as<Layout>(Bdesc),
                        as<Layout>(Cdesc), as<Layout>(Ddesc)};
  if (product.validity() != CUBLAS_STATUS_SUCCESS) return product.validity();
  Preference promised;
  if (algo != nullptr) std::memcpy(static_cast<void*>(&promised), algo, sizeof promised);
  if (workspaceSizeInBytes < promised.workspace_bytes || !is_aligned(workspace, 256) ||
      (C == D && product.c != product.d))
    return CUBLAS_STATUS_INVALID_VALUE;
  if (!std::ranges::equal(std::array<const void*, 4>{A, B, C, D}, promised.alignments, is_aligned))
    return CUBLAS_STATUS_NOT_SUPPORTED;

  const bool fused = product.operation.epilogue != CUBLASLT_EPILOGUE_DEFAULT;
  if (fused && faults().refused_epilogues) return CUBLAS_STATUS_NOT_SUPPORTED;
  const Call call{product,
                  *static_cast<const float*>(alpha),
                  *static_cast<const float*>(beta),
                  A,
                  B,
                  C,
                  D,
                  (promised.reduction_schemes & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) != 0,
                  fused && faults().wrong_epilogues};
  check_memory(call, workspace, static_cast<Index>(workspaceSizeInBytes), stream);
  counts().fused_epilogues += fused ? 1 : 0;
  ++counts().matmuls;
  if (execution == Execution::everything) enqueue(stream, [call] { call.run(); });
  if (execution == Execution::own_kernels) enqueue(stream, [call] { call.write_zeros(); });
  return CUBLAS_STATUS_SUCCESS;
}

// NOLINTEND(readability-identifier-naming)
