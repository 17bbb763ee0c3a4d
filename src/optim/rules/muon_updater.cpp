// The momentum stays sharded. Each rank advances its slices of it, and sends the resulting
// direction to the matrix's owner. That one orthogonalizes the whole matrix, and the slices go back
// the same way.

#include "optim/rules/muon_updater.hpp"

#include <utility>
#include <vector>

#include "optim/rules/muon_trace.hpp"
#include "optim/store/storage.hpp"

namespace lockstep {
namespace {

constexpr int kIterations = 5;

/// The device memory of an updater, by its bytes or as buffers.
template <class Array>
struct MuonSpace {
  // These two are by wave in flight.
  std::vector<Array> matrices;
  std::vector<Array> slices;
  Array other_x;
  Array gram;
  Array polynomial;
  Array sums;

  template <class Allocate>
  MuonSpace(const MuonPlan& plan, DType dtype, const Allocate& allocate)
      : other_x(allocate(plan.largest_batch() * size_of(dtype))),
        gram(allocate(plan.largest_grams() * size_of(dtype))),
        polynomial(allocate(plan.largest_grams() * size_of(dtype))),
        sums(allocate(bytes_of<float>(plan.largest_grams()))) {
    for (Index slot = 0; slot < plan.waves_in_flight(); ++slot) {
      matrices.push_back(allocate(plan.most_matrices() * size_of(dtype)));
      slices.push_back(allocate(plan.most_slices() * size_of(dtype)));
    }
  }
};

/// One rank's part in a wave.
struct MuonWave {
  struct Slice {
    Piece piece;
    /// Where its direction lies, on the way out and on the way back.
    TensorView direction;
  };
  struct OwnBatch {
    const MuonBatch* batch;
    MatrixBatch matrices;
  };

  std::vector<Slice> slices;
  std::vector<OwnBatch> batches;
  // Within a group: this rank's slices of others' matrices, and others' slices of its own.
  std::vector<Transfer> with_owners;
  std::vector<Transfer> with_holders;
  // The owner's group passes the result on to the other groups.
  std::vector<Transfer> to_replicas;
  std::vector<Transfer> from_replicas;
  std::unique_ptr<Event> gathered;
  std::unique_ptr<Event> returned;
};

class MuonUpdater final : public Updater {
 public:
  MuonUpdater(const UpdaterContext& context, const UpdatePlan& decision, const UpdateRule& rule,
              DType dtype)
      : context_(context),
        layout_(context.storage.context().layout),
        decision_(decision),
        dtype_(dtype),
        plan_(layout_, rule, context.storage.context().stage),
        space_(plan_, dtype,
               [&](Index bytes) { return context.storage.context().allocate(bytes); }),
        computed_(context.device.create_event()) {
    for (const std::vector<MuonBatch>& batches : plan_.waves())
      waves_.push_back(route(batches, std::ssize(waves_) % plan_.waves_in_flight()));
  }

  std::shared_ptr<TransformTrace> trace(const std::vector<Piece>& sample, Index number,
                                        Index most_bytes) override {
    trace_ = std::make_shared<MuonTrace>(context_, layout_, plan_, dtype_, sample);
    trace_->choose_matrices(number, most_bytes);
    return trace_;
  }

  void prepare() override {
    const std::shared_ptr<MuonTrace> trace = std::move(trace_);
    const Index count = std::ssize(waves_);
    const Index lag = layout_.all_ranks() > 1 ? 1 : 0;
    for (Index wave = -lag; wave < count + lag; ++wave) {
      if (wave + lag < count) send_to_owners(waves_[wave + lag]);
      if (wave >= 0 && wave < count) orthogonalize(waves_[wave], trace.get());
      if (wave >= lag) update_weights(waves_[wave - lag]);
    }
  }

  void apply(const UpdateArrays& /*arrays*/) override {}

 private:
  int group_of(int rank) const { return rank / plan_.group_size(); }
  int place_of(int rank) const { return rank % plan_.group_size(); }
  Range within_matrix(const Piece& piece) const {
    const Index begin = layout_.elements_of(piece.tensor).begin;
    return {piece.elements.begin - begin, piece.elements.end - begin};
  }

  MuonWave route(const std::vector<MuonBatch>& batches, Index slot) const {
    MuonWave wave;
    wave.gathered = context_.device.create_event();
    wave.returned = context_.device.create_event();
    const int rank = context_.world.rank();
    Index used = 0;
    for (const MuonBatch& batch : batches) {
      if (batch.owner == rank) {
        route_own(batch, space_.matrices[slot].view(dtype_), wave);
        continue;
      }
      for (const ParamId id : batch.tensors) {
        for (const Piece& piece : plan_.slices_of(id, place_of(rank))) {
          const Range room{used, used + piece.elements.size()};
          add_slice({piece, space_.slices[slot].view(dtype_).elements(room)}, batch.owner, wave);
          used = round_up(room.end, MuonPlan::kAlignment);
        }
      }
    }
    return wave;
  }

  void route_own(const MuonBatch& batch, TensorView space, MuonWave& wave) const {
    const MatrixBatch matrices{{space.address_of(batch.offset), dtype_, batch.rows, batch.cols},
                               batch.count()};
    wave.batches.push_back({&batch, matrices});
    for (Index index = 0; index < batch.count(); ++index) {
      for (const Piece& piece : plan_.slices_of(batch.tensors[index])) {
        const TensorView part = matrices[index].elements(within_matrix(piece));
        if (piece.owner == place_of(batch.owner)) {
          add_slice({piece, part}, batch.owner, wave);
        } else {
          wave.with_holders.push_back({piece.owner, part});
        }
      }
    }
  }

  void add_slice(const MuonWave::Slice& slice, int owner, MuonWave& wave) const {
    const int rank = context_.world.rank();
    wave.slices.push_back(slice);
    if (group_of(owner) != group_of(rank)) {
      wave.from_replicas.push_back({group_of(owner), slice.direction});
      return;
    }
    if (owner != rank) wave.with_owners.push_back({place_of(owner), slice.direction});
    for (int group = 0; group < group_of(layout_.all_ranks()); ++group) {
      if (group != group_of(rank)) wave.to_replicas.push_back({group, slice.direction});
    }
  }

  /// Runs `exchange` on the collectives' stream, behind what has been computed so far.
  template <class Exchange>
  void communicate(Event& done, const Exchange& exchange) {
    if (layout_.all_ranks() == 1) return;
    context_.stream.record(*computed_);
    context_.comm_stream.wait(*computed_);
    exchange(context_.communicator, context_.comm_stream);
    context_.comm_stream.record(done);
  }

  void await(const Event& done) const {
    if (layout_.all_ranks() == 1) return;
    const Phase phase(context_.device, Work::communication);
    context_.stream.wait(done);
  }

  void send_to_owners(MuonWave& wave) {
    for (const auto& [piece, direction] : wave.slices) {
      context_.ops.muon_momentum(
          {.plan = decision_,
           .tensor = piece.tensor,
           .offset = within_matrix(piece).begin,
           .gradient = context_.storage.sums(piece.tensor, piece.elements),
           .momentum = context_.storage.of_tensor(piece.tensor).slots.front()->flat(piece.elements),
           .direction = direction},
          context_.stream);
    }
    communicate(*wave.gathered, [&](Communicator& ranks, Stream& stream) {
      ranks.within_group().send_recv(wave.with_owners, wave.with_holders, stream);
    });
  }

  void orthogonalize(MuonWave& wave, MuonTrace* trace) {
    await(*wave.gathered);
    for (const auto& [batch, matrices] : wave.batches) iterate(*batch, matrices, trace);
    communicate(*wave.returned, [&](Communicator& ranks, Stream& stream) {
      ranks.within_group().send_recv(wave.with_holders, wave.with_owners, stream);
      ranks.across_groups().send_recv(wave.to_replicas, wave.from_replicas, stream);
    });
  }

  void iterate(const MuonBatch& batch, MatrixBatch matrices, MuonTrace* trace) const {
    const auto square = [&](const Buffer& buffer, DType dtype) {
      return MatrixBatch{{buffer.data(), dtype, batch.gram_edge(), batch.gram_edge()},
                         batch.count()};
    };
    static_assert(kIterations % 2 == 1, "the last must end where the normalization started");
    NewtonSchulzArgs args{
        .x = {{space_.other_x.data(), dtype_, batch.rows, batch.cols}, batch.count()},
        .next = matrices,
        .gram = square(space_.gram, dtype_),
        .polynomial = square(space_.polynomial, dtype_),
        .sums = square(space_.sums, DType::fp32)};
    context_.ops.normalize({matrices, args.x}, context_.stream);
    if (trace != nullptr) trace->note_start(batch, matrices, args.x);
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      context_.ops.newton_schulz(args, context_.stream);
      if (trace != nullptr) trace->note_iteration(batch, args);
      std::swap(args.x, args.next);
    }
    if (trace != nullptr) trace->note_end(batch, matrices);
  }

  void update_weights(const MuonWave& wave) const {
    await(*wave.returned);
    for (const auto& [piece, direction] : wave.slices) {
      const SegmentStores& stores = context_.storage.of_tensor(piece.tensor);
      const Shape& shape = layout_.tensors()[piece.tensor].shape;
      context_.ops.muon_update(
          {.plan = decision_,
           .tensor = piece.tensor,
           .rows = shape[0],
           .cols = shape[1],
           .direction = direction,
           .weights = stores.weights->array().view(piece.tensor, piece.elements),
           .master = stores.master ? stores.master->flat(piece.elements) : TensorView{}},
          context_.stream);
    }
  }

  UpdaterContext context_;
  const ParamLayout& layout_;
  UpdatePlan decision_;
  DType dtype_;
  MuonPlan plan_;
  MuonSpace<Buffer> space_;
  std::vector<MuonWave> waves_;
  std::unique_ptr<Event> computed_;
  /// For the coming update only.
  std::shared_ptr<MuonTrace> trace_;
};

}  // namespace

Index muon_staging_bytes(const MuonPlan& plan, DType dtype) {
  Index total = 0;
  const MuonSpace<Index> space(plan, dtype, [&](Index bytes) { return total += bytes; });
  return total;
}

std::unique_ptr<Updater> make_muon_updater(const UpdaterContext& context,
                                           const UpdatePlan& decision, const UpdateRule& rule,
                                           DType dtype) {
  return std::make_unique<MuonUpdater>(context, decision, rule, dtype);
}

}  // namespace lockstep
