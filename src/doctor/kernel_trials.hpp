#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/backend.hpp"

// Each runs a model's kernel, forward and backward, against its definition in fp64, with which it
// shares no code. It returns the first fault, or nothing.

namespace lockstep::doctor {

enum class Ending : std::uint8_t { none, accumulate, addend, gelu, gelu_gradient };
enum class Padded : std::uint8_t { none, a, c };

struct MatmulCase {
  Index m, n, k;
  bool transpose_a = false;
  bool transpose_b = false;
  bool bias = false;
  Ending ending = Ending::none;
  Padded padded = Padded::none;
  /// Allows for a matmul that is rounded to c's dtype before its epilogue, as cuBLASLt's may be.
  bool rounds_inside = false;
  /// With `transpose_a` alone. It accumulates if c does.
  std::optional<BiasGradient::Source> bias_grad{};
};

struct AttentionCase {
  Index seq_len;
  Index heads;
  Index head_size;
  /// Allows for probabilities that are rounded to the dtype on the way, as a fused kernel's are.
  bool rounds_inside = false;
  /// Heads to each key.
  Index group_size = 1;
  /// If given, the sequences hold documents of these lengths in turn, cut at each sequence's end.
  std::vector<Index> document_lengths{};
  Index window = 0;
  float dropout = 0;
};

struct NormCase {
  Index rows;
  Index cols;
  bool with_addend = false;
  bool is_rms = false;
  /// A layer norm without a bias, or an RMSNorm with one.
  bool swaps_bias = false;
};

std::string try_matmul(const Backend& backend, DType dtype, DType c_dtype, const MatmulCase& shape);
std::string try_gelu(const Backend& backend, DType dtype);
std::string try_nonlinearities(const Backend& backend, DType dtype);
std::string try_squared_error(const Backend& backend, DType dtype, Index size);
/// sum_rows() and add().
std::string try_sums(const Backend& backend, DType dtype, Index rows, Index cols);
std::string try_layer_norm(const Backend& backend, DType dtype, const NormCase& shape);
std::string try_scale(const Backend& backend, DType dtype, Index cols, float dropout);
std::string try_swiglu(const Backend& backend, DType dtype, Index width);
std::string try_rotation(const Backend& backend, DType dtype, Index head_size);
std::string try_embedding(const Backend& backend, DType dtype, Index width);
/// The embedding of positions and the rotation, in packed documents.
std::string try_packed_positions(const Backend& backend, DType dtype);
/// For a vocabulary of 18 or more.
std::string try_cross_entropy(const Backend& backend, DType dtype, Index vocabulary, Index padding);
std::string try_attention(const Backend& backend, DType dtype, const AttentionCase& shape);
/// Compares two runs' bits with each other, and with no definition.
std::string try_attention_twice(const Backend& backend, DType dtype, const AttentionCase& shape);

}  // namespace lockstep::doctor
