// cuBLASLt is column-major, and a row-major matrix is the column-major one's transpose. So it is
// asked for c' = b' a': its A is our b, and its B our a.

#include "kernels/cuda/cublas_lt.hpp"

#include <cublasLt.h>

#include <bit>
#include <cstdint>
#include <map>
#include <optional>
#include <tuple>

#include "core/cuda/shared_library.hpp"
#include "core/error.hpp"

namespace lockstep::cuda {
namespace {

struct Api {
  SharedLibrary library{fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR),
                        LOCKSTEP_CUBLAS_LIBRARY_DIR, "cublasLtCreate"};
  LOCKSTEP_IMPORT(cublasLtCreate);
  LOCKSTEP_IMPORT(cublasLtDestroy);
  LOCKSTEP_IMPORT(cublasLtGetStatusString);
  LOCKSTEP_IMPORT(cublasLtGetVersion);
  LOCKSTEP_IMPORT(cublasLtMatmul);
  LOCKSTEP_IMPORT(cublasLtMatmulAlgoConfigGetAttribute);
  LOCKSTEP_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  LOCKSTEP_IMPORT(cublasLtMatmulDescCreate);
  LOCKSTEP_IMPORT(cublasLtMatmulDescDestroy);
  LOCKSTEP_IMPORT(cublasLtMatmulDescSetAttribute);
  LOCKSTEP_IMPORT(cublasLtMatmulPreferenceCreate);
  LOCKSTEP_IMPORT(cublasLtMatmulPreferenceDestroy);
  LOCKSTEP_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  LOCKSTEP_IMPORT(cublasLtMatrixLayoutCreate);
  LOCKSTEP_IMPORT(cublasLtMatrixLayoutDestroy);
  LOCKSTEP_IMPORT(cublasLtMatrixLayoutSetAttribute);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

void check_cublas(cublasStatus_t status, const char* operation) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(
      fmt::format("cuBLASLt failed in {}: {}", operation, api().cublasLtGetStatusString(status)));
}

template <auto kDestroy, class Handle>
cublasStatus_t destroy(Handle handle) {
  return (api().*kDestroy)(handle);
}

template <class Handle, auto kDestroy>
using OwnedByLt = Owned<Handle, destroy<kDestroy, Handle>>;

using Operation = OwnedByLt<cublasLtMatmulDesc_t, &Api::cublasLtMatmulDescDestroy>;
using Layout = OwnedByLt<cublasLtMatrixLayout_t, &Api::cublasLtMatrixLayoutDestroy>;
using Preference = OwnedByLt<cublasLtMatmulPreference_t, &Api::cublasLtMatmulPreferenceDestroy>;

// Each attribute has one exact type, which callers spell out.

template <class T>
void set(const Operation& operation, cublasLtMatmulDescAttributes_t attribute,
         std::type_identity_t<T> value) {
  check_cublas(api().cublasLtMatmulDescSetAttribute(operation.get(), attribute,
                                                    static_cast<const void*>(&value), sizeof(T)),
               "describing a matmul");
}

template <class T>
void set(const Layout& layout, cublasLtMatrixLayoutAttribute_t attribute,
         std::type_identity_t<T> value) {
  check_cublas(api().cublasLtMatrixLayoutSetAttribute(layout.get(), attribute, &value, sizeof(T)),
               "describing a matrix");
}

template <class T>
void set(const Preference& preference, cublasLtMatmulPreferenceAttributes_t attribute,
         std::type_identity_t<T> value) {
  check_cublas(
      api().cublasLtMatmulPreferenceSetAttribute(preference.get(), attribute, &value, sizeof(T)),
      "stating a preference");
}

/// All about a matrix that the choice of algorithm depends on.
struct Form {
  DType dtype;
  Index rows;
  Index cols;
  Index stride;
  /// In bytes, of every row.
  std::uint32_t alignment;

  explicit Form(TensorView view)
      : dtype(view.dtype),
        rows(view.rows),
        cols(view.cols),
        stride(view.stride()),
        alignment(1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(view.data) |
                                         static_cast<std::uintptr_t>(stride * size_of(dtype)) |
                                         256U)) {}

  auto operator<=>(const Form&) const = default;
};

TensorView gelu_side(const Epilogue& epilogue) {
  return epilogue.gelu_output.is_given() ? epilogue.gelu_output : epilogue.gelu_input;
}

cublasLtEpilogue_t epilogue_of(const MatmulArgs& args) {
  const bool bias = args.bias.is_given();
  if (args.bias_grad.slot.view.is_given()) {
    return args.bias_grad.source == BiasGradient::Source::a ? CUBLASLT_EPILOGUE_BGRADB
                                                            : CUBLASLT_EPILOGUE_BGRADA;
  }
  if (args.epilogue.gelu_input.is_given()) return CUBLASLT_EPILOGUE_DGELU;
  if (args.epilogue.gelu_output.is_given())
    return bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
  return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

/// A matmul in cuBLASLt's terms: d = epilogue(a b + c), with `aux` as GELU's input. The
/// place of the `bias` also serves for its gradient.
struct Operands {
  TensorView a, b, c, d, bias, aux;

  explicit Operands(const MatmulArgs& args)
      : a(args.b), b(args.a), d(args.c), bias(args.bias), aux(args.epilogue.gelu_input) {
    if (args.epilogue.gelu_output.is_given()) aux = std::exchange(d, args.epilogue.gelu_output);
    if (args.bias_grad.slot.view.is_given()) bias = args.bias_grad.slot.view;
    c = args.start().is_given() ? args.start() : d;
  }
};

/// What cuBLASLt's documents rule out, whatever the heuristic would say.
bool is_allowed(const MatmulArgs& args) {
  const DType input = args.a.dtype;
  const DType output = args.c.dtype;
  if (args.b.dtype != input || (output != input && output != DType::fp32)) return false;
  const TensorView bias = Operands(args).bias;
  if (bias.is_given() && (bias.dtype != output || args.epilogue.gelu_input.is_given()))
    return false;
  return !gelu_side(args.epilogue).is_given() || args.c.stride() % 8 == 0;
}

Layout describe(TensorView matrix, Index count, Index batch_stride) {
  cudaDataType type = CUDA_R_32F;
  if (matrix.dtype == DType::bf16) type = CUDA_R_16BF;
  if (matrix.dtype == DType::fp16) type = CUDA_R_16F;
  cublasLtMatrixLayout_t created = nullptr;
  check_cublas(
      api().cublasLtMatrixLayoutCreate(&created, type, matrix.cols, matrix.rows, matrix.stride()),
      "describing a matrix");
  Layout layout(created);
  if (count > 1) {
    set<std::int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(count));
    set<std::int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                      batch_stride > 0 ? batch_stride : matrix.rows * matrix.stride());
  }
  return layout;
}

Preference preference_for(const Operands& operands) {
  cublasLtMatmulPreference_t created = nullptr;
  check_cublas(api().cublasLtMatmulPreferenceCreate(&created), "stating a preference");
  Preference preference(created);
  set<std::uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                     CudaStream::kWorkspaceBytes);
  // The other schemes of split-K round partial sums to the output's type.
  set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                     CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                     Form(operands.a).alignment);
  set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                     Form(operands.b).alignment);
  set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                     Form(operands.c).alignment);
  set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                     Form(operands.d).alignment);
  return preference;
}

void point_at(const Operation& operation, const Operands& operands) {
  if (operands.bias.is_given())
    set<void*>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands.bias.data);
  if (operands.aux.is_given())
    set<void*>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, operands.aux.data);
}

struct Plan {
  Operation operation;
  Layout a, b, c, d;
  std::optional<cublasLtMatmulAlgo_t> algorithm;

  /// Only kernels for Hopper and later do.
  bool uses_clusters() const {
    if (!algorithm) return false;
    std::uint16_t shape = CUBLASLT_CLUSTER_SHAPE_AUTO;
    std::size_t written = 0;
    check_cublas(
        api().cublasLtMatmulAlgoConfigGetAttribute(
            &*algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, &shape, sizeof shape, &written),
        "describing an algorithm");
    return shape != CUBLASLT_CLUSTER_SHAPE_AUTO;
  }
};

}  // namespace

struct CublasLt::State {
  using Kind = std::tuple<Form, Form, Form, Form, Form, Form, bool, bool, cublasLtEpilogue_t, Index,
                          std::array<Index, 3>>;

  bool tf32 = false;
  OwnedByLt<cublasLtHandle_t, &Api::cublasLtDestroy> handle;
  std::map<Kind, Plan> plans;

  Operation describe_operation(const MatmulArgs& args, const Operands& operands) const {
    const bool use_tf32 = tf32 && args.a.dtype == DType::fp32;
    cublasLtMatmulDesc_t created = nullptr;
    check_cublas(
        api().cublasLtMatmulDescCreate(
            &created, use_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "describing a matmul");
    Operation operation(created);
    set<std::int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA,
                      args.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set<std::int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB,
                      args.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    set<std::uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(args));
    if (operands.aux.is_given())
      set<std::int64_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, operands.aux.stride());
    point_at(operation, operands);  // The heuristic reads their alignment.
    return operation;
  }

  Plan make_plan(const MatmulArgs& args, const Operands& operands, const Repeats& repeats) const {
    const auto [of_a, of_b, of_c] = repeats.strides;
    const Index count = repeats.count;
    Plan plan{describe_operation(args, operands), describe(operands.a, count, of_b),
              describe(operands.b, count, of_a),  describe(operands.c, count, of_c),
              describe(operands.d, count, of_c),  std::nullopt};
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = api().cublasLtMatmulAlgoGetHeuristic(
        handle.get(), plan.operation.get(), plan.a.get(), plan.b.get(), plan.c.get(), plan.d.get(),
        preference_for(operands).get(), 1, &best, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return plan;
    check_cublas(status, "choosing an algorithm");
    if (found > 0 && best.state == CUBLAS_STATUS_SUCCESS) plan.algorithm = best.algo;
    return plan;
  }

  /// Some epilogues exist only in Ampere's kernels, at about half of Hopper's speed. A pass of our
  /// own then costs far less.
  bool gives_up_a_newer_kernel(const Plan& plan, const MatmulArgs& args,
                               const Repeats& repeats) const {
    if (!gelu_side(args.epilogue).is_given() && !args.bias_grad.slot.view.is_given()) return false;
    MatmulArgs bare = args;
    bare.epilogue = {};
    bare.bias_grad = {};
    return !plan.uses_clusters() && make_plan(bare, Operands(bare), repeats).uses_clusters();
  }

  const Plan& plan_for(const MatmulArgs& args, const Operands& operands, const Repeats& repeats) {
    const Kind kind{Form(operands.a),    Form(operands.b),   Form(operands.c), Form(operands.d),
                    Form(operands.bias), Form(operands.aux), args.transpose_a, args.transpose_b,
                    epilogue_of(args),   repeats.count,      repeats.strides};
    const auto known = plans.find(kind);
    if (known != plans.end()) return known->second;
    Plan plan = make_plan(args, operands, repeats);
    if (gives_up_a_newer_kernel(plan, args, repeats)) plan.algorithm.reset();
    return plans.emplace(kind, std::move(plan)).first->second;
  }
};

CublasLt::CublasLt(bool tf32) : state_(std::make_unique<State>()) {
  state_->tf32 = tf32;
  cublasLtHandle_t handle = nullptr;
  check_cublas(api().cublasLtCreate(&handle), "start-up");
  state_->handle.reset(handle);
}

CublasLt::~CublasLt() = default;

bool CublasLt::try_multiply(const MatmulArgs& args, CudaStream& stream, Repeats repeats) {
  if (!is_allowed(args)) return false;
  const Operands operands(args);
  const Plan& plan = state_->plan_for(args, operands, repeats);
  if (!plan.algorithm) return false;
  point_at(plan.operation, operands);
  const float beta = args.start().is_given() ? 1 : 0;
  const cublasStatus_t status = api().cublasLtMatmul(
      state_->handle.get(), plan.operation.get(), &repeats.scale, operands.a.data, plan.a.get(),
      operands.b.data, plan.b.get(), &beta, operands.c.data, plan.c.get(), operands.d.data,
      plan.d.get(), &*plan.algorithm, stream.workspace(), CudaStream::kWorkspaceBytes,
      stream.handle());
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;  // The heuristic can be wrong.
  check_cublas(status, "a matmul");
  return true;
}

void CublasLt::multiply(const MatmulArgs& args, CudaStream& stream, Repeats repeats) {
  if (try_multiply(args, stream, repeats)) return;
  throw Error(fmt::format("cuBLASLt has no kernel for a {} x {} x {} matmul from {} to {}",
                          args.c.rows, args.c.cols, args.depth(), name_of(args.a.dtype),
                          name_of(args.c.dtype)));
}

std::string CublasLt::version() {
  const std::size_t number = api().cublasLtGetVersion();
  return fmt::format("cuBLASLt {}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

}  // namespace lockstep::cuda
