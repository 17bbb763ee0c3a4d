#include "optim/rules/muon_plan.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <queue>
#include <utility>

namespace lockstep {
namespace {

/// So that a slice fits one message.
constexpr Index kLongestSlice = Index{1} << 27;

std::vector<MuonBatch> make_batches(const ParamLayout& layout, const UpdateRule& rule) {
  std::vector<MuonBatch> batches;
  std::map<Shape, std::size_t> newest;
  for (ParamId id = 0; id < layout.tensor_count(); ++id) {
    const TensorPlan& tensor = layout.tensors()[id];
    const Index size = layout.elements_of(id).size();
    if (tensor.format.rule != &rule || size == 0) continue;
    const auto open = newest.find(tensor.shape);
    if (open != newest.end() &&
        batches[open->second].size() + size <= layout.partition().batch_elements) {
      batches[open->second].tensors.push_back(id);
    } else {
      newest[tensor.shape] = batches.size();
      batches.push_back({{id}, tensor.shape[0], tensor.shape[1]});
    }
  }
  return batches;
}

}  // namespace

double MuonBatch::cost() const {
  // Two matmuls over X, of which one is symmetric, and a symmetric one over the Gram matrix.
  const auto edge = static_cast<double>(gram_edge());
  return edge * (3 * static_cast<double>(size()) + static_cast<double>(count()) * edge * edge);
}

MuonPlan::MuonPlan(const ParamLayout& layout, const UpdateRule& rule, int zero_stage)
    : layout_(layout), group_size_(zero_stage > 0 ? layout.ranks() : 1) {
  deal(make_batches(layout, rule));
  for (const std::vector<MuonBatch>& wave : waves_) measure(wave);
}

void MuonPlan::deal(std::vector<MuonBatch> batches) {
  std::ranges::sort(batches, {}, [](const MuonBatch& batch) {
    return std::pair(-batch.cost(), batch.tensors.front());
  });
  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int turn = 0; turn < layout_.all_ranks(); ++turn) loads.emplace(0, turn);
  // Idle ranks are taken from each group in turn, since an owner's group serves all the others.
  const int groups = layout_.all_ranks() / group_size_;
  struct Cursor {
    std::size_t wave = 0;
    Index offset = 0;
  };
  std::vector<Cursor> cursors(layout_.all_ranks());
  for (MuonBatch& batch : batches) {
    const auto [load, turn] = loads.top();
    loads.pop();
    loads.emplace(load + batch.cost(), turn);
    const int rank = turn % groups * group_size_ + turn / groups;
    Cursor& cursor = cursors[rank];
    if (cursor.offset > 0 && cursor.offset + batch.size() > layout_.partition().wave_elements)
      cursor = {cursor.wave + 1, 0};
    batch.owner = rank;
    batch.offset = std::exchange(cursor.offset, round_up(cursor.offset + batch.size(), kAlignment));
    if (cursor.wave == waves_.size()) waves_.emplace_back();
    waves_[cursor.wave].push_back(std::move(batch));
  }
}

void MuonPlan::measure(const std::vector<MuonBatch>& wave) {
  std::vector<Index> slices(group_size_);
  for (const MuonBatch& batch : wave) {
    most_matrices_ = std::max(most_matrices_, batch.offset + batch.size());
    largest_batch_ = std::max(largest_batch_, batch.size());
    largest_grams_ =
        std::max(largest_grams_, batch.count() * batch.gram_edge() * batch.gram_edge());
    for (const ParamId id : batch.tensors) {
      for (const Piece& slice : slices_of(id))
        slices[slice.owner] += round_up(slice.elements.size(), kAlignment);
    }
  }
  if (layout_.all_ranks() > 1) most_slices_ = std::max(most_slices_, std::ranges::max(slices));
}

std::vector<Piece> MuonPlan::slices_of(ParamId id) const {
  if (group_size_ > 1) return layout_.pieces_of(id, kLongestSlice);
  const Range whole = layout_.elements_of(id);
  std::vector<Piece> slices(ceil_div(whole.size(), kLongestSlice));
  for (Index index = 0; Piece& slice : slices)
    slice = {id, piece_of(whole, kLongestSlice, index++), 0};
  return slices;
}

std::vector<Piece> MuonPlan::slices_of(ParamId id, int place) const {
  return group_size_ > 1 ? layout_.pieces_of(id, kLongestSlice, place) : slices_of(id);
}

Index MuonPlan::waves_in_flight() const {
  return std::min<Index>(std::ssize(waves_), layout_.all_ranks() > 1 ? 3 : 1);
}

}  // namespace lockstep
