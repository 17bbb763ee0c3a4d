#include "train/micro_batch.hpp"

#include <algorithm>

#include "model/families/registry.hpp"
#include "train/inputs.hpp"

namespace lockstep {

double workspace_bytes(const ModelConfig& config, DType dtype, Index sequences, Index seq_len,
                       const WorkSizes& sizes) {
  constexpr Index kTile = 128;
  const Index side = round_up(seq_len, kTile);
  const Index bytes_per_query =
      side * sizes.bytes_per_score + round_up(config.head_size, 64) * sizes.bytes_per_query_element;
  const double queries = static_cast<double>(sequences * config.heads) * static_cast<double>(side);
  return static_cast<double>(sizes.workspace_bytes) +
         (dtype == DType::fp32 ? 0 : queries * static_cast<double>(bytes_per_query));
}

double MicroBatches::activation_bytes(Index sequences) const {
  return lockstep::activation_bytes(config, {settings.dtype, sequences * seq_len,
                                             sizes.logit_elements, true, recompute_of(settings)});
}

double MicroBatches::bytes(Index sequences) const {
  return activation_bytes(sequences) +
         workspace_bytes(config, settings.dtype, sequences, seq_len, sizes);
}

Index MicroBatches::choose(int ranks, std::optional<double> room) const {
  if (settings.micro_batch) return std::min(*settings.micro_batch, settings.global_batch);
  const auto evened_out = [&](Index largest) {
    const Index rounds = ceil_div(settings.global_batch, ranks * largest);
    return ceil_div(settings.global_batch, ranks * rounds);
  };
  if (settings.reduce == Reduction::ordered) {
    // Its bits follow this choice, which thus must follow neither the rank count nor the memory.
    constexpr int kUsualRanks = 8;
    ranks = kUsualRanks;
    room.reset();
  }
  if (!room) return evened_out(comfortable_batch(sizes, seq_len));

  // The libraries take memory too as they load, and NCCL as it connects.
  constexpr double kUsableShare = 0.9;
  Index sequences = evened_out(std::max<Index>(1, sizes.most_micro_batch_tokens / seq_len));
  while (sequences > 1 && bytes(sequences) > kUsableShare * *room)
    sequences = evened_out(sequences - 1);
  return sequences;
}

}  // namespace lockstep
