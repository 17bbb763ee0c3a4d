// The conformance suite: what every transport must do.

#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>

#include "core/cpu/cpu_device.hpp"
#include "core/cpu/cpu_stream.hpp"
#include "core/host.hpp"
#include "ranks/rig.hpp"

namespace lockstep::test {
namespace {

struct Transport {
  const char* name;
  HostTransport options;
  /// Whether the data is in memory from the communicator.
  bool own_memory = true;
};

void PrintTo(const Transport& transport, std::ostream* out) { *out << transport.name; }

class Conformance : public testing::TestWithParam<Transport> {
 protected:
  static constexpr Index kMargin = 64;
  static constexpr std::byte kUntouched{0x5a};
  using Collective = std::function<void(Communicator&, TensorView, Stream&)>;

  /// Runs a collective on `values`, which arrive late, and returns what it leaves.
  Values run(const Collective& collective, DType dtype, const Values& values) {
    const Index size = std::ssize(values);
    const Index bytes = size * size_of(dtype) + 2 * kMargin;
    const Buffer buffer =
        GetParam().own_memory ? communicator->allocate(bytes) : device.allocate(bytes);
    const TensorView data = flat_view(buffer.as<std::byte>() + kMargin, dtype, size);
    Trial trial(device, *stream);
    stream->copy_now(buffer.data(), std::vector(bytes, kUntouched).data(), bytes);
    const TensorView input = trial.tensor(dtype, 1, size, values);
    const TensorView output = trial.blank(dtype, 1, size);

    if (rank() == ++calls % ranks()) delay(*stream);
    stream->copy(data.data, input.data, data.bytes());
    collective(*communicator, data, *stream);
    stream->copy(output.data, data.data, data.bytes());
    stream->zero(data.data, data.bytes());  // No peer may still be reading it.
    EXPECT_EQ(std::ranges::count(download(*stream, buffer.as<std::byte>(), bytes), kUntouched),
              2 * kMargin);
    return trial.read(output);
  }

  template <class Check>
  static void for_each_shape(const Check& check) {
    for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16, DType::fp64}) {
      for (const Index piece : {0, 1, 4097}) check(dtype, piece);
    }
    if (ranks() <= 3) check(DType::fp64, 150'001);  // More chunks than are in flight at once.
  }

  static Values sum_over_ranks(Index size) {
    Values sum(size);
    for (int source = 0; source < ranks(); ++source) {
      std::ranges::transform(sum, small_integers(size, source), sum.begin(), std::plus{});
    }
    return sum;
  }

  static Values piece_at(const Values& values, int index) {
    const Index size = std::ssize(values) / ranks();
    return {values.begin() + index * size, values.begin() + (index + 1) * size};
  }

  Device& device = runtime().device();
  std::shared_ptr<Communicator> communicator = communicator_for(GetParam().options);
  std::unique_ptr<Stream> stream = device.create_stream();
  int calls = 0;
};

TEST_P(Conformance, ReduceScatter) {
  for_each_shape([&](DType dtype, Index piece) {
    const Values result =
        run(&Communicator::reduce_scatter, dtype, small_integers(piece * ranks(), rank()));
    EXPECT_TRUE(
        are_close(piece_at(result, rank()), piece_at(sum_over_ranks(piece * ranks()), rank()), 0));
  });
}

TEST_P(Conformance, AllReduce) {
  for_each_shape([&](DType dtype, Index piece) {
    const Values result =
        run(&Communicator::all_reduce, dtype, small_integers(piece * ranks(), rank()));
    EXPECT_TRUE(are_close(result, sum_over_ranks(piece * ranks()), 0));
  });
}

TEST_P(Conformance, AllGather) {
  for_each_shape([&](DType dtype, Index piece) {
    const Values whole = small_integers(piece * ranks(), 99);
    Values own(whole.size(), kNan);
    std::ranges::copy(piece_at(whole, rank()), own.begin() + rank() * piece);
    EXPECT_TRUE(are_close(run(&Communicator::all_gather, dtype, own), whole, 0));
  });
}

TEST_P(Conformance, AllToAll) {
  for_each_shape([&](DType dtype, Index piece) {
    const Index size = piece * ranks();
    const Buffer received = device.allocate(size * size_of(dtype));
    const auto there_and_back = [&](Communicator& over, TensorView data, Stream& on) {
      over.all_to_all(data, flat_view(received.data(), dtype, size), on);
      on.copy(data.data, received.data(), data.bytes());
    };
    const Values result = run(there_and_back, dtype, small_integers(size, rank()));
    for (int source = 0; source < ranks(); ++source) {
      EXPECT_TRUE(
          are_close(piece_at(result, source), piece_at(small_integers(size, source), rank()), 0));
    }
  });
}

TEST_P(Conformance, Broadcast) {
  int root = 0;
  for_each_shape([&](DType dtype, Index size) {
    root = (root + 1) % ranks();
    const auto broadcast = [&](Communicator& over, TensorView data, Stream& on) {
      over.broadcast(data, root, on);
    };
    EXPECT_TRUE(are_close(run(broadcast, dtype, small_integers(size, rank())),
                          small_integers(size, root), 0));
  });
}

TEST_P(Conformance, SendAndReceive) {
  if (ranks() == 1) GTEST_SKIP() << "needs a peer";
  // Each rank but 0 sends its first half, as two arrays, into the next one's second half.
  constexpr Index kPart = 1001;
  const int next = (rank() + 1) % ranks();
  const int last = (rank() + ranks() - 1) % ranks();
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  const auto pass_on = [&](Communicator& over, TensorView data, Stream& on) {
    if (rank() != 0) sends = {{next, data.elements({0, 1})}, {next, data.elements({1, kPart})}};
    if (last != 0)
      receives = {{last, data.elements({2 * kPart - 1, 2 * kPart})},
                  {last, data.elements({kPart, 2 * kPart - 1})}};
    over.send_recv(sends, receives, on);
  };
  Values right = small_integers(2 * kPart, rank());
  const Values theirs = small_integers(2 * kPart, last);
  if (last != 0)
    std::rotate_copy(theirs.begin(), theirs.begin() + 1, theirs.begin() + kPart,
                     right.begin() + kPart);
  EXPECT_TRUE(are_close(run(pass_on, DType::bf16, small_integers(2 * kPart, rank())), right, 0));
}

TEST_P(Conformance, MeasuringWhileSummingChangesNoBit) {
  // More than one chunk of messages, with blocks of odd lengths and gaps between them.
  constexpr Index kBlocks = 67;
  const Index piece = kBlocks * kBlockSize;
  const Index origin = 5 * kBlockSize;
  std::vector<Block> table(kBlocks);
  for (Index i = 0; i < kBlocks; ++i)
    table[i] = {origin + rank() * piece + i * kBlockSize + 16 * (i % 2), 0,
                static_cast<std::int32_t>(i),
                static_cast<std::int32_t>(i % 3 == 0 ? i + 1 : kBlockSize - 16 * (i % 2))};
  if (on_gpu() || ranks() > 4) GTEST_SKIP() << "is the CPU's, and runs on up to four ranks";
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    std::array<Values, 2> findings;
    for (const bool fused : {false, true}) {
      std::vector<BlockStats> stats(kBlocks);
      const auto reduce = [&](Communicator& over, TensorView data, Stream& on) {
        const AnalyseArgs own{{table.data(), kBlocks}, {data.data, dtype, origin}, stats.data()};
        if (fused && over.try_reduce_scatter_and_analyse(data, own, on)) return;
        over.reduce_scatter(data, on);
        runtime().backend().optimizer_ops->analyse(own, on);
      };
      const Values sums = run(reduce, dtype, random_values(piece * ranks(), rank(), dtype));
      Values& found = findings[fused ? 1 : 0];
      for (const Block& block : table) {
        const BlockStats& of_block = stats[block.tensor];
        found.insert(found.end(), {of_block.sum_squares, of_block.largest, of_block.tensor});
        std::copy_n(&sums[block.position - origin], block.length, std::back_inserter(found));
      }
    }
    EXPECT_TRUE(are_close(findings[1], findings[0], 0));
  }
}

TEST_P(Conformance, AllRanksGetTheSameBitsOfASumThatRounds) {
  const Values sum =
      run(&Communicator::all_reduce, DType::fp32, random_values(Index{500} * ranks(), rank()));
  EXPECT_THAT(world().all_gather(fmt::format("{}", fmt::join(sum, " "))),
              testing::Each(fmt::format("{}", fmt::join(sum, " "))));
}

TEST_P(Conformance, AddsInRankOrderAndRoundsOnce) {
  const Index size = Index{500} * ranks();
  for (const DType dtype : kAllDTypes) {
    if (on_gpu() && dtype == DType::fp32) continue;  // NCCL adds those, in an order of its own.
    // Equal groups add their own fp32 values up first.
    const int group =
        dtype == DType::fp32 && GetParam().options.group_size == 2 && ranks() % 2 == 0 ? 2 : 1;
    const auto add = [](double first, double second) { return static_cast<float>(first + second); };
    Values sum(size);
    for (int first = 0; first < ranks(); first += group) {
      Values terms = random_values(size, first, dtype);
      if (group == 2)
        std::ranges::transform(terms, random_values(size, first + 1, dtype), terms.begin(), add);
      std::ranges::transform(sum, terms, sum.begin(), add);
    }
    EXPECT_EQ(run(&Communicator::all_reduce, dtype, random_values(size, rank(), dtype)),
              HostTensor(dtype, 1, size, sum).values());
  }
}

TEST_P(Conformance, MakesProgressWhileTheHostDoesNothing) {
  if (on_gpu()) GTEST_SKIP() << "a GPU needs no thread for that";
  const Buffer buffer = communicator->allocate(bytes_of<float>(Index{100'000} * ranks()));
  std::atomic<bool> done = false;
  stream->zero(buffer.data(), buffer.bytes());
  communicator->all_reduce(buffer.view(DType::fp32), *stream);
  CpuStream::launch(*stream, [flag = &done] {
    *flag = true;
    flag->notify_one();
  });
  done.wait(false);
  EXPECT_NO_THROW(stream->synchronize());
}

TEST_P(Conformance, RefusesASizeThatDoesNotDivide) {
  if (ranks() == 1) GTEST_SKIP() << "every size divides";
  float value = 0;
  EXPECT_THROW(communicator->all_gather(flat_view(&value, DType::fp32, 1), *stream), InputError);
}

TEST_P(Conformance, RefusesAnAbsentRootAndAnAllToAllInPlace) {
  const Buffer buffer = device.allocate(bytes_of<float>(Index{3} * ranks()));
  const TensorView data = buffer.view(DType::fp32).elements({0, Index{2} * ranks()});
  EXPECT_THROW(communicator->broadcast(data, ranks(), *stream), InputError);
  EXPECT_THROW(communicator->all_to_all(data, data.elements({1, 1 + data.size()}), *stream),
               InputError);
  EXPECT_THROW(
      communicator->all_to_all(data, data.elements({data.size(), data.size() + ranks()}), *stream),
      InputError);
}

std::vector<Transport> transports() {
  if (on_gpu()) return {{"nccl", {}}};
  return {{"shared_memory", {}},
          {"messages", {.group_size = 1}},
          {"both", {.group_size = 2}},
          {"foreign_memory", {}, false}};
}

INSTANTIATE_TEST_SUITE_P(Each, Conformance, testing::ValuesIn(transports()),
                         testing::PrintToStringParamName());

TEST(Transport, SaysWhatItUses) {
  if (ranks() < 3 || on_gpu()) GTEST_SKIP() << "needs two groups of CPU ranks";
  EXPECT_EQ(TappedCommunicator({}).transport(), "shared memory");
  EXPECT_EQ(TappedCommunicator({.group_size = 1}).transport(), "messages");
  EXPECT_EQ(TappedCommunicator({.group_size = 2}).transport(), "shared memory and messages");
}

TEST(Transport, AnAbsentRankIsNamedAtTheDeadline) {
  if (ranks() != 2) GTEST_SKIP() << "runs on two ranks";
  const auto impatient = make_job();
  const auto communicator = make_host_communicator(*impatient, {}, ignore);
  const Buffer buffer = communicator->allocate(8);
  impatient->set_timeout(0.05);
  if (rank() == 0) {
    EXPECT_THAT([&] { communicator->all_gather(buffer.view(DType::fp32), *make_inline_stream(1)); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("rank 1 in an all-gather")));
  }
  world().barrier();
}

TEST(Transport, S12MovesMoreThanTwoGibibytes) {
  if (ranks() != 2 || on_gpu()) GTEST_SKIP() << "runs on two CPU ranks";
  constexpr Index kBytes = (Index{1} << 31) + 8;
  if (std::ranges::min(world().all_gather(available_memory())) < 5 * kBytes)
    GTEST_SKIP() << "needs 10 GiB";
  const Buffer buffer = allocate_host_memory(2 * kBytes);
  const auto last_of = [&](int piece) -> double& {
    return buffer.as<double>()[(piece + 1) * kBytes / 8 - 1];
  };
  last_of(rank()) = 7 + rank();
  TappedCommunicator({.group_size = 1})
      .all_gather(buffer.view(DType::bf16), *make_inline_stream(1));
  EXPECT_EQ(last_of(1 - rank()), 8 - rank());

  last_of(0) = 20 + rank();
  rank() == 0 ? world().send(1, buffer.data(), kBytes) : world().receive(0, buffer.data(), kBytes);
  EXPECT_EQ(last_of(0), 20);
}

TEST(Transport, ServesEachPartOfASplitGroupOnItsOwn) {
  if (on_gpu() && ranks() > 3) GTEST_SKIP() << "NCCL takes seconds to start";
  const auto half = runtime().world().split(rank() % 2);
  const auto communicator = runtime().make_communicator(*half);
  const Buffer buffer = communicator->allocate(bytes_of<float>(half->size()));
  const std::vector<float> own(half->size(), static_cast<float>(1 << rank()));
  runtime().stream().copy_now(buffer.data(), own.data(), buffer.bytes());
  communicator->all_reduce(buffer.view(DType::fp32), runtime().stream());
  const int members = (rank() % 2 == 0 ? 0x555 : 0xaaa) % (1 << ranks());
  EXPECT_THAT(download(runtime().stream(), buffer.as<float>(), half->size()),
              testing::Each(static_cast<float>(members)));
}

}  // namespace
}  // namespace lockstep::test
