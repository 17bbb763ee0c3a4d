#include "comm/communicator.hpp"

#include <functional>

#include "core/error.hpp"

namespace lockstep {
namespace {

class LoneCommunicator final : public Communicator {
 public:
  explicit LoneCommunicator(Device& device) : device_(device) {}

  Buffer allocate(Index bytes) override { return device_.allocate(bytes); }

  void reduce_scatter(TensorView /*data*/, Stream& /*stream*/) override {}
  void all_gather(TensorView /*data*/, Stream& /*stream*/) override {}
  void all_reduce(TensorView /*data*/, Stream& /*stream*/) override {}
  void all_to_all(TensorView data, TensorView received, Stream& stream) override {
    require_apart(data, received);
    stream.copy(received.data, data.data, data.bytes());
  }
  void broadcast(TensorView /*data*/, int root, Stream& /*stream*/) override {
    require_root(root, 1);
  }
  void send_recv(std::span<const Transfer> sends, std::span<const Transfer> receives,
                 Stream& /*stream*/) override {
    require(sends.empty() && receives.empty(), "a lone rank has no peer");
  }

  std::string transport() const override { return "none"; }
  Index staging_bytes() const override { return 0; }

 private:
  Device& device_;
};

}  // namespace

Index require_pieces(TensorView data, int ranks) {
  require(data.size() % ranks == 0, "a collective cannot cut {} elements {} ways", data.size(),
          ranks);
  return data.size() / ranks;
}

void require_apart(TensorView data, TensorView received) {
  require(data.bytes() == received.bytes(), "an all-to-all cannot send {} bytes and receive {}",
          data.bytes(), received.bytes());
  const auto starts_before_end = [](TensorView one, TensorView other) {
    return std::less{}(one.data, other.address_of(other.size()));
  };
  require(!starts_before_end(data, received) || !starts_before_end(received, data),
          "an all-to-all cannot receive into what it sends");
}

void require_root(int root, int ranks) {
  require(root >= 0 && root < ranks, "there is no rank {} to broadcast from", root);
}

std::unique_ptr<Communicator> make_lone_communicator(Device& device) {
  return std::make_unique<LoneCommunicator>(device);
}

}  // namespace lockstep
