#include "optim/rules/muon_trace.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <ranges>
#include <utility>

#include "core/device_array.hpp"
#include "optim/verify/sample_sender.hpp"

namespace lockstep {
namespace {

/// Of one matrix: the input and six values of X, and five each of the Gram matrix and its
/// polynomial.
Index traced_bytes(const MuonBatch& batch, DType dtype) {
  return (7 * batch.rows * batch.cols + 10 * batch.gram_edge() * batch.gram_edge()) *
         size_of(dtype);
}

}  // namespace

MuonTrace::MuonTrace(const StepContext& context, const ParamLayout& layout, const MuonPlan& plan,
                     DType dtype, std::vector<Piece> sample)
    : context_(context),
      layout_(layout),
      plan_(plan),
      dtype_(dtype),
      sample_(std::move(sample)),
      inputs_(sample_.size()),
      outputs_(sample_.size()),
      ends_(sample_.size()) {
  for (std::size_t index = 0; index < sample_.size(); ++index)
    pieces_by_tensor_.emplace(sample_[index].tensor, index);
}

Index MuonTrace::most_bytes(const MuonPlan& plan, DType dtype, Index budget) {
  std::map<int, Index> by_rank;
  Index most = 0;
  for (const std::vector<MuonBatch>& wave : plan.waves()) {
    for (const MuonBatch& batch : wave) {
      const Index all = by_rank[batch.owner] += batch.count() * traced_bytes(batch, dtype);
      most = std::max({most, traced_bytes(batch, dtype), budget > 0 ? std::min(all, budget) : all});
    }
  }
  return most;
}

void MuonTrace::choose_matrices(Index number, Index budget) {
  number_ = number;
  // The shapes alternate, since a faulty kernel may be one that a single shape takes. The last of a
  // batch go first, since only they depend on its strides.
  std::map<Shape, Index> seen;
  std::multimap<Index, std::pair<ParamId, Index>> queue;
  for (const std::vector<MuonBatch>& wave : plan_.waves()) {
    for (const MuonBatch& batch : wave) {
      if (batch.owner != context_.world.rank()) continue;
      for (const ParamId id : std::views::reverse(batch.tensors))
        queue.emplace(seen[layout_.tensors()[id].shape]++,
                      std::pair(id, traced_bytes(batch, dtype_)));
    }
  }
  std::vector<std::vector<ParamId>> turns(1);
  Index used = 0;
  for (const auto& [id, bytes] : std::views::values(queue)) {
    if (budget > 0 && used > 0 && used + bytes > budget) {
      turns.emplace_back();
      used = 0;
    }
    turns.back().push_back(id);
    used += bytes;
  }
  for (const ParamId id : turns[number % std::ssize(turns)]) chosen_.try_emplace(id);
}

reference::StoredMatrix MuonTrace::copy_of(TensorView view) const {
  return {download(context_.stream, view.as<std::byte>(), view.bytes()), view.dtype, view.rows,
          view.cols};
}

void MuonTrace::copy_sample(const MuonBatch& batch, MatrixBatch matrices, Copies& copies) const {
  for (Index index = 0; index < batch.count(); ++index) {
    const Index begin = layout_.elements_of(batch.tensors[index]).begin;
    for (auto [entry, end] = pieces_by_tensor_.equal_range(batch.tensors[index]); entry != end;
         ++entry) {
      const Range elements = sample_[entry->second].elements;
      copies[entry->second] =
          copy_of(matrices[index].elements({elements.begin - begin, elements.end - begin}));
    }
  }
}

void MuonTrace::note_start(const MuonBatch& batch, MatrixBatch input, MatrixBatch normalized) {
  copy_sample(batch, input, inputs_);
  for (Index index = 0; index < batch.count(); ++index) {
    if (const auto chosen = chosen_.find(batch.tensors[index]); chosen != chosen_.end())
      chosen->second = {copy_of(input[index]), copy_of(normalized[index]), {}};
  }
}

void MuonTrace::note_iteration(const MuonBatch& batch, const NewtonSchulzArgs& args) {
  for (Index index = 0; index < batch.count(); ++index) {
    if (const auto chosen = chosen_.find(batch.tensors[index]); chosen != chosen_.end())
      chosen->second.iterations.push_back(
          {copy_of(args.gram[index]), copy_of(args.polynomial[index]), copy_of(args.next[index])});
  }
}

void MuonTrace::note_end(const MuonBatch& batch, MatrixBatch output) {
  copy_sample(batch, output, outputs_);
  taken_.insert(taken_.end(), batch.tensors.begin(), batch.tensors.end());
}

std::string MuonTrace::find_own_mismatch() {
  for (const auto& [id, work] : std::exchange(chosen_, {})) {
    const std::string mismatch = reference::find_mismatch(work, Random(number_).fork(id));
    if (!mismatch.empty())
      return fmt::format("in the orthogonalization of {} on rank {}, {}",
                         layout_.tensors()[id].name, context_.world.rank(), mismatch);
  }
  return {};
}

std::vector<int> MuonTrace::find_takers(std::string& mismatch) const {
  std::string own(taken_.size() * sizeof(ParamId), 0);
  std::ranges::copy(std::as_bytes(std::span(taken_)), reinterpret_cast<std::byte*>(own.data()));
  std::vector<int> takers(layout_.tensor_count(), -1);
  for (int rank = 0; const std::string& list : context_.world.all_gather(own)) {
    for (std::size_t at = 0; at < list.size(); at += sizeof(ParamId)) {
      ParamId id = 0;
      std::memcpy(&id, &list[at], sizeof id);
      takers[id] = rank;
    }
    ++rank;
  }
  // By the layout, since the plan is what could have lost a matrix.
  const UpdateRule* rule =
      layout_.tensors()[plan_.waves().front().front().tensors.front()].format.rule;
  for (ParamId id = 0; id < layout_.tensor_count() && mismatch.empty(); ++id) {
    if (layout_.tensors()[id].format.rule == rule && !layout_.elements_of(id).empty() &&
        takers[id] < 0)
      mismatch = "no rank orthogonalized " + layout_.tensors()[id].name;
  }
  return takers;
}

std::string MuonTrace::verify(SampleSender& sender) {
  std::string mismatch;
  const std::vector<int> takers = find_takers(mismatch);
  const std::string own = context_.world.run_and_sync_errors([&] { return find_own_mismatch(); });
  for (const std::string& finding : context_.world.all_gather(own)) {
    if (mismatch.empty()) mismatch = finding;
  }
  std::map<int, std::vector<std::size_t>> pieces_by_rank;
  for (std::size_t index = 0; index < sample_.size(); ++index) {
    const int taker = takers[sample_[index].tensor];
    pieces_by_rank[taker].push_back(index);
    if (taker < 0 && context_.world.is_root())
      ends_[index].output.resize(sample_[index].elements.size());
  }
  sender.for_each_rank(context_.world.size(), [&](int rank) {
    for (const std::size_t index : pieces_by_rank[rank]) {
      const auto fetch = [&](reference::StoredMatrix& copy) {
        return sender.fetch({copy.bytes.data(), dtype_}, sample_[index].elements.size());
      };
      ends_[index] = {dtype_, fetch(inputs_[index]), fetch(outputs_[index])};
    }
  });
  return mismatch;
}

}  // namespace lockstep
