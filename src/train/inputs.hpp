#pragma once

#include <optional>
#include <string>

#include "core/error.hpp"
#include "model/hf/model_source.hpp"
#include "runtime/runtime.hpp"

// Checks what the commands' options ask of a model. Each fault is an InputError that names the
// option.

namespace lockstep {

/// Throws unless a rank can hold the weights, a forward pass over so many tokens, and `more_bytes`.
void require_room_to_infer(const ModelSource& source, DType dtype, Index tokens,
                           const Runtime& runtime, double more_bytes = 0);

/// Unless a length is given, the model's context, up to a length that ordinary memory holds.
Index choose_seq_len(std::optional<Index> seq_len, const ModelConfig& config);

/// Sequences per micro-batch: enough for full speed, and few enough to bound the activations.
Index comfortable_batch(const WorkSizes& sizes, Index seq_len);

/// Quoted if need be, for a command that a message suggests.
std::string for_shell(const std::string& word);

}  // namespace lockstep
