#include <dlfcn.h>
#include <gmock/gmock.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <set>
#include <string>
#include <thread>

#include "core/cpu/cpu_device.hpp"
#include "core/cpu/cpu_stream.hpp"
#include "core/error.hpp"
#include "core/host.hpp"
#include "core/param_access.hpp"
#include "core/random.hpp"

namespace lockstep::test {
namespace {

TEST(HostMemory, IsAligned) {
  for (const Index bytes : {1, 100'000, 3 << 20}) {
    const Buffer buffer = allocate_host_memory(bytes);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % 64, 0);
  }
}

TEST(HostMemory, IsReusedThoughLaterAllocationsOutliveIt) {
  // Asked at run time, since a sanitizer build compiles the tests as a release build does.
  if (dlsym(RTLD_DEFAULT, "__asan_init") != nullptr) GTEST_SKIP() << "ASan holds freed memory back";
  std::array<void*, 20> addresses{};
  std::array<std::string, addresses.size()> survivors;
  for (std::size_t i = 0; i < addresses.size(); ++i) {
    const Buffer buffer = allocate_host_memory(100'000);
    addresses[i] = buffer.data();
    survivors[i].resize(110'000);
  }
  EXPECT_LE(std::set(addresses.begin(), addresses.end()).size(), 2);
}

TEST(Stream, RunsMoreTasksThanItsQueueHoldsInOrder) {
  const auto stream = make_worker_stream(1);
  std::vector<int> seen;
  for (int i = 0; i < 5000; ++i)
    CpuStream::launch(*stream, [log = &seen, i] { log->push_back(i); });
  stream->synchronize();
  std::vector<int> expected(5000);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(seen, expected);
}

TEST(Stream, WaitsForThePointThatTheEventMarkedAtTheTime) {
  const auto producer = make_worker_stream(1);
  const auto consumer = make_worker_stream(1);
  const auto event = make_cpu_event();
  int value = 0;
  int copy = 0;
  std::atomic<bool> copied = false;
  CpuStream::launch(*producer, [to = &value] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    *to = 7;
  });
  producer->record(*event);
  consumer->wait(*event);
  // Were the wait to follow this later record, the two streams would wait for each other.
  CpuStream::launch(*producer, [flag = &copied] { flag->wait(false); });
  producer->record(*event);
  consumer->copy_now(&copy, &value, sizeof value);
  copied = true;
  copied.notify_one();
  producer->synchronize();
  EXPECT_EQ(copy, 7);
}

TEST(Stream, AFailureDropsLaterWorkAndReachesEveryWaiter) {
  const auto failing = make_worker_stream(1);
  const auto waiting = make_worker_stream(1);
  const auto event = make_cpu_event();
  bool ran = false;
  CpuStream::launch(*failing, [] { throw Error("broken"); });
  CpuStream::launch(*failing, [flag = &ran] { *flag = true; });
  failing->record(*event);
  waiting->wait(*event);
  EXPECT_THROW(waiting->synchronize(), Error);
  EXPECT_THROW(make_inline_stream(1)->wait(*event), Error);
  EXPECT_THROW(failing->synchronize(), Error);
  EXPECT_FALSE(ran);
}

TEST(Random, PermutesEverySize) {
  for (Index size = 1; size <= 300; ++size) {
    std::vector<bool> seen(size);
    for (Index i = 0; i < size; ++i) seen.at(Random(size).permute(i, size)) = true;
    EXPECT_EQ(seen, std::vector<bool>(size, true)) << size;
  }
}

TEST(Random, AShuffleSendsAnIndexAnywhereEquallyOften) {
  std::vector<int> counts(10);
  for (Index seed = 0; seed < 10'000; ++seed) ++counts[Random(seed).permute(3, 10)];
  EXPECT_THAT(counts, testing::Each(testing::AllOf(testing::Gt(850), testing::Lt(1150))));
}

TEST(Random, NormalValuesHaveNormalMoments) {
  std::vector<float> values(200'001);
  Random(1).fork("a").fill_normal(values, 2);
  const auto moment = [&](int power) {
    double sum = 0;
    for (const float value : values) sum += std::pow(value / 2, power);
    return sum / static_cast<double>(values.size());
  };
  EXPECT_NEAR(moment(1), 0, 0.01);
  EXPECT_NEAR(moment(2), 1, 0.015);
  EXPECT_NEAR(moment(4), 3, 0.1);
  EXPECT_NE(Random(1).fork("ab").bits(0), Random(1).fork("ba").bits(0));
}

TEST(Shape, CountsElementsAndRefusesOverflow) {
  EXPECT_EQ(element_count({}), 1);
  EXPECT_EQ(element_count({3, 0}), 0);
  EXPECT_EQ(element_count({Index{1} << 20, Index{1} << 20}), Index{1} << 40);
  EXPECT_THROW(element_count({Index{1} << 40, Index{1} << 40}), InputError);
  EXPECT_THROW(element_count({-1}), InputError);
}

TEST(Host, FormatsBytes) {
  EXPECT_EQ(format_bytes(Index{1023}), "1023 B");
  EXPECT_EQ(format_bytes(Index{3} << 29), "1.5 GiB");
}

TEST(DType, NoKernelTakesOneTypeForAnother) {
  for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16})
    with_type(dtype, [&]<class T>(T) { EXPECT_EQ(DTypeOf<T>::value, dtype); });
  for (const DType dtype : {DType::fp64, DType::int32, DType{9}})
    EXPECT_THROW(with_type(dtype, [](auto /*value*/) {}), Error);
}

}  // namespace
}  // namespace lockstep::test
