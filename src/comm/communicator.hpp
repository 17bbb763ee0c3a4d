#pragma once

#include <memory>
#include <span>
#include <string>

#include "core/device.hpp"
#include "core/tensor_view.hpp"

namespace lockstep {

struct AnalyseArgs;

/// An array that goes to another rank, or comes from it. It has at most 1 GiB.
struct Transfer {
  int peer;
  TensorView data;
};

/// Collectives on device memory, in the order of a stream. All ranks make the same calls
/// in the same order, on one stream at a time. Once a stream has passed a collective, its rank may
/// do with the memory as it likes.
///
/// `data` is cut into one equal piece per rank, so its size must be a multiple of the rank count.
class Communicator : public Interface {
 public:
  /// Memory that this transport moves fastest, though any device memory works. Collective. Every
  /// rank must pass a collective the same part of the same allocation.
  virtual Buffer allocate(Index bytes) = 0;
  /// Zeros, of which all ranks have one and the same copy; or nothing, if this transport has none.
  /// Collective. To all-gather or broadcast there is only to wait for the others.
  virtual Buffer allocate_common(Index /*bytes*/) { return {}; }

  /// Leaves each rank's own piece summed over the ranks, and its other pieces undefined.
  virtual void reduce_scatter(TensorView data, Stream& stream) = 0;
  /// The same, and measures the blocks of this rank's piece as it sums them; what lies between them
  /// is left undefined. False on all ranks, with nothing queued, if the transport cannot.
  virtual bool try_reduce_scatter_and_analyse(TensorView /*data*/, const AnalyseArgs& /*own*/,
                                              Stream& /*stream*/) {
    return false;
  }
  /// Copies each rank's own piece to all ranks.
  virtual void all_gather(TensorView data, Stream& stream) = 0;
  /// Leaves the same sum, bit for bit, on all ranks.
  virtual void all_reduce(TensorView data, Stream& stream) = 0;
  /// Sends piece r of `data` to rank r, and puts what rank r sends in piece r of `received`, which
  /// is another array of the same size.
  virtual void all_to_all(TensorView data, TensorView received, Stream& stream) = 0;
  /// Copies all of rank `root`'s data, of any size, to the other ranks.
  virtual void broadcast(TensorView data, int root, Stream& stream) = 0;
  /// Involves only the peers that it names. Two ranks must list what passes between them in the
  /// same order, and the lists must last until the stream has passed.
  virtual void send_recv(std::span<const Transfer> sends, std::span<const Transfer> receives,
                         Stream& stream) = 0;

  // Where the ranks shard in groups, only these two parts have send_recv(): the ranks of this one's
  // group, and those that have its place in each group.
  virtual Communicator& within_group() { return *this; }
  virtual Communicator& across_groups() { return *this; }

  /// How the data of the allocations so far will travel.
  virtual std::string transport() const = 0;
  virtual Index staging_bytes() const = 0;
};

// What every transport refuses, by InputError.

/// Returns the size of a piece.
Index require_pieces(TensorView data, int ranks);
void require_apart(TensorView data, TensorView received);
void require_root(int root, int ranks);

/// For a job of one rank, on any device.
std::unique_ptr<Communicator> make_lone_communicator(Device& device);

}  // namespace lockstep
