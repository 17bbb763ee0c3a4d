#pragma once

#include <map>
#include <string>
#include <vector>

#include "optim/rules/muon_plan.hpp"
#include "optim/rules/muon_reference.hpp"
#include "optim/rules/update_rule.hpp"

namespace lockstep {

/// What a rank copies to the host of the matrices that it orthogonalizes in a checked step: the
/// sample's elements of all, before and after; and every iteration of a few, which take turns.
class MuonTrace final : public TransformTrace {
 public:
  MuonTrace(const StepContext& context, const ParamLayout& layout, const MuonPlan& plan,
            DType dtype, std::vector<Piece> sample);

  /// On any rank, under that budget.
  static Index most_bytes(const MuonPlan& plan, DType dtype, Index budget);
  /// Those of check `number`: as many as fit the budget, but at least one; or with 0, all.
  void choose_matrices(Index number, Index budget);

  // These wait for the stream.
  void note_start(const MuonBatch& batch, MatrixBatch input, MatrixBatch normalized);
  void note_iteration(const MuonBatch& batch, const NewtonSchulzArgs& args);
  void note_end(const MuonBatch& batch, MatrixBatch output);

  std::string verify(SampleSender& sender) override;
  const Ends& ends_of(std::size_t piece) const override { return ends_[piece]; }

 private:
  /// By piece of the sample.
  using Copies = std::vector<reference::StoredMatrix>;

  reference::StoredMatrix copy_of(TensorView view) const;
  void copy_sample(const MuonBatch& batch, MatrixBatch matrices, Copies& copies) const;
  std::string find_own_mismatch();
  /// By tensor, the rank that took it, or -1. Collective.
  std::vector<int> find_takers(std::string& mismatch) const;

  StepContext context_;
  const ParamLayout& layout_;
  const MuonPlan& plan_;
  DType dtype_;
  std::vector<Piece> sample_;
  std::multimap<ParamId, std::size_t> pieces_by_tensor_;
  Index number_ = 0;

  std::vector<ParamId> taken_;
  std::map<ParamId, reference::Orthogonalization> chosen_;
  Copies inputs_;
  Copies outputs_;
  std::vector<Ends> ends_;
};

}  // namespace lockstep
