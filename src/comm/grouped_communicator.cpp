#include "comm/grouped_communicator.hpp"

#include "core/error.hpp"

namespace lockstep {
namespace {

class GroupedCommunicator final : public Communicator {
 public:
  GroupedCommunicator(const HostGroup& world, int group_size, const CommunicatorMaker& make)
      : world_(world),
        group_(world.split(world.rank() / group_size)),
        replicas_(world.split(world.rank() % group_size)),
        within_(within_parts([&] { return make(*group_); })),
        across_(within_parts([&] { return make(*replicas_); })) {}

  Buffer allocate(Index bytes) override {
    return within_parts([&] { return within_->allocate(bytes); });
  }

  void reduce_scatter(TensorView data, Stream& stream) override {
    const Index size = require_pieces(data, world_.size()) * replicas_->size();
    within_->reduce_scatter(data, stream);
    across_->all_reduce(data.elements(piece_of({0, data.size()}, size, group_->rank())), stream);
  }
  void all_gather(TensorView data, Stream& stream) override { within_->all_gather(data, stream); }
  void all_reduce(TensorView data, Stream& stream) override {
    reduce_scatter(data, stream);
    all_gather(data, stream);
  }
  void all_to_all(TensorView /*data*/, TensorView /*received*/, Stream& /*stream*/) override {
    reject("there is no all-to-all across groups");
  }
  void broadcast(TensorView data, int root, Stream& stream) override {
    require_root(root, world_.size());
    if (group_->rank() == root % group_->size())
      across_->broadcast(data, root / group_->size(), stream);
    within_->broadcast(data, root % group_->size(), stream);
  }

  void send_recv(std::span<const Transfer> /*sends*/, std::span<const Transfer> /*receives*/,
                 Stream& /*stream*/) override {
    reject("ranks exchange either within a group, or across groups");
  }
  Communicator& within_group() override { return *within_; }
  Communicator& across_groups() override { return *across_; }

  std::string transport() const override {
    return fmt::format("{} within groups, {} across them", within_->transport(),
                       across_->transport());
  }
  Index staging_bytes() const override {
    return within_->staging_bytes() + across_->staging_bytes();
  }

 private:
  /// An error of `work` reaches all ranks of its own part by itself, and the other parts by this.
  template <class Work>
  std::invoke_result_t<Work> within_parts(const Work& work) const {
    return world_.run_and_sync_errors(work);
  }

  const HostGroup& world_;
  std::unique_ptr<HostGroup> group_;
  std::unique_ptr<HostGroup> replicas_;
  std::unique_ptr<Communicator> within_;
  std::unique_ptr<Communicator> across_;
};

}  // namespace

std::unique_ptr<Communicator> make_grouped_communicator(const HostGroup& world, int group_size,
                                                        const CommunicatorMaker& make) {
  if (group_size == world.size()) return make(world);
  return std::make_unique<GroupedCommunicator>(world, group_size, make);
}

}  // namespace lockstep
