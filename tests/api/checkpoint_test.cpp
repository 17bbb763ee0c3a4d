#include <xxhash.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <set>

#include "api/support.hpp"
#include "core/hasher.hpp"
#include "io/json.hpp"
#include "io/safetensors.hpp"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

/// Has every kind of tensor. Its steps have one micro-batch, and so the same bits on any ranks.
class Model {
 public:
  explicit Model(World world, Index size = 5 * kBlockSize + 3,
                 const std::function<void(std::vector<Parameter>&, Options&)>& change = {})
      : world_(std::move(world)), optimizer_(make(size, change)) {}

  ShardedAdamW& operator*() { return optimizer_; }
  ShardedAdamW* operator->() { return &optimizer_; }

  void start() {
    for (const char* name : kTensors) {
      const ParamId id = optimizer_.id_of(name);
      optimizer_.write(Quantity::master, id, floats(values_for(name, 0)));
    }
  }

  /// Step 2 overflows, and "rare" has a gradient in odd steps only.
  void step(Index number) {
    if (world_.rank() == 0) {
      for (const std::string name : {"matrix", "rare", "bare"}) {
        Values gradient = values_for(name, number);
        if (number == 2) gradient.back() = kInf;
        world_.context().write(optimizer_.gradient(optimizer_.id_of(name)), floats(gradient));
      }
      if (number % 2 == 0) optimizer_.no_gradient(optimizer_.id_of("rare"));
      optimizer_.end_micro_batch();
    }
    optimizer_.step();
  }

  void run(Range steps) {
    if (steps.begin == 1) start();
    for (Index number = steps.begin; number < steps.end; ++number) step(number);
  }

  /// Everything that can be asked of it, by name, on all ranks.
  std::string bits() {
    std::string all = fmt::format("{} {}", optimizer_.step_count(),
                                  world_.context().download(optimizer_.loss_scale()).front());
    const auto append = [&](const std::vector<float>& values) {
      all.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
    };
    for (const std::string name : kTensors) {
      const ParamId id = optimizer_.id_of(name);
      all += std::to_string(optimizer_.update_counts()[id]);
      append(optimizer_.read(Quantity::master, id));
      if (name == "frozen") continue;
      append(optimizer_.read(Quantity::m, id));
      append(optimizer_.read(Quantity::v, id));
    }
    append(optimizer_.read(Quantity::v_max, optimizer_.id_of("rare")));
    all = runtime_of(world_).world().broadcast(all);
    for (const char* name : kTensors)
      append(world_.context().download(optimizer_.weight(optimizer_.id_of(name))));
    optimizer_.end_inference();
    return all;
  }

 private:
  static constexpr std::array kTensors{"matrix", "rare", "bare", "frozen", "empty"};

  ShardedAdamW make(Index size,
                    const std::function<void(std::vector<Parameter>&, Options&)>& change) {
    const Context& on = world_.context();
    std::vector<Parameter> parameters{
        {"matrix", Flat{{2, size}, DType::bf16}, Flat{{2, size}}},
        {.name = "rare", .value = on.zeros({size}), .grad = on.zeros({size}), .group = "odd"},
        {.name = "bare",
         .value = Flat{{3}, DType::fp16},
         .grad = Flat{{3}},
         .group = "slow",
         .master = false},
        {.name = "frozen", .value = on.zeros({size}, DType::bf16), .frozen = true},
        {"empty", Flat{{0, 2}}, Flat{{0, 2}}}};
    Options options{
        .adamw = {.lr = 0.1},
        .max_norm = 1,
        .schedule = {.warmup = 20},
        .loss_scaling = {.initial = 16, .dynamic = true, .growth_interval = 3},
        .groups = {{.name = "odd", .beta2 = 0.5, .amsgrad = true}, {.name = "slow", .lr = 0.05}},
        .reduction = Reduction::ordered,
        .micro_batches = 1,
        .bucket_size = 1,
        .check_every = 0,

        .pooled_units = 4};
    if (change) change(parameters, options);
    for (const Parameter& parameter : parameters)
      sizes_[parameter.name] =
          std::visit([](const auto& value) { return element_count(value.shape); }, parameter.value);
    if (options.sharded) options.zero = zero_under_test();
    return {world_, parameters, options};
  }

  Values values_for(const std::string& name, Index seed) {
    return random_values(sizes_.at(name), 100 * seed + name.front());
  }

  World world_;
  std::map<std::string, Index> sizes_;
  ShardedAdamW optimizer_;
};

class Checkpoint : public testing::Test {
 protected:
  static void on_root(const std::function<void()>& work) {
    world().run_and_sync_errors([&] {
      if (rank() == 0) work();
    });
  }

  static void flip(const fs::path& file, Index offset) {
    std::string bytes = read_file(file);
    bytes[(offset + bytes.size()) % bytes.size()] ^= 1;
    std::ofstream(file, std::ios::binary) << bytes;
  }

  std::vector<std::string> names_in(const std::string& name) const {
    std::vector<std::string> names;
    for (const auto& entry : fs::directory_iterator(folder / name))
      names.push_back(entry.path().filename());
    std::ranges::sort(names);
    world().barrier();
    return names;
  }

  const SharedFolder folder;
  const std::string path = folder / "a checkpoint";
};

TEST_F(Checkpoint, R1LoadsAndGoesOnAtAnyRankCountAndItsFilesDoNotShowWhich) {
  std::string saved;
  std::string later;
  on_first_ranks((ranks() + 1) / 2, [&](const World& some) {
    Model model(some);
    model.run({1, 5});
    model->save(path, std::string_view("a\0b", 3));
    saved = model.bits();
    model.run({5, 8});
    later = model.bits();
  });
  saved = world().broadcast(saved);
  later = world().broadcast(later);

  for (const int count : std::set{1, std::min(3, ranks()), ranks()}) {
    const std::string again = folder / std::to_string(count);
    on_first_ranks(count, [&](const World& some) {
      Model model(some, 5 * kBlockSize + 3, [&](auto& /*parameters*/, Options& options) {
        options.sharded = count != 3;
        options.check_every = 9;
      });
      const Loaded loaded = model->load(path);
      EXPECT_EQ(loaded.extra, std::string("a\0b", 3));
      EXPECT_THAT(loaded.changes, ElementsAre());
      EXPECT_TRUE(model.bits() == saved) << count;
      model->save(again + "/", loaded.extra);
      model.run({5, 8});
      EXPECT_TRUE(model.bits() == later) << count;
    });
    for (const auto& file : fs::directory_iterator(path))
      EXPECT_TRUE(read_file(file.path()) == read_file(again / file.path().filename())) << file;
  }
}

TEST_F(Checkpoint, HoldsWholeTensorsUnderTheChecksumsThatTheManualDefines) {
  const auto xxh128 = [](std::string_view bytes) {
    const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
    return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
  };
  // Long enough for several waves.
  Model model(shared_world(), on_gpu() ? 9000 : 300'001);
  model.run({1, 2});
  model->save(path);
  const std::vector<float> m = model->read(Quantity::m, 0);
  if (rank() != 0) return;

  std::string text = read_file(path + "/manifest.json");
  const Json manifest = Json::parse(text);
  EXPECT_EQ(manifest["checksum"], xxh128(text.replace(16, 32, 32, '0')));
  std::set<std::string> names;
  for (const Json& file : manifest["files"]) {
    const SafetensorsReader reader(path + "/" + file["name"].get<std::string>());
    const std::string bytes = read_file(reader.path());
    for (const auto& [name, entry] : reader.entries()) {
      names.insert(name);
      EXPECT_EQ(file["checksums"][name],
                xxh128(bytes.substr(entry.bytes.begin, entry.bytes.size())));
      EXPECT_TRUE(name != "m/matrix" || reader.read(name) == m);
    }
  }
  EXPECT_EQ(names.size(), 14);
  EXPECT_TRUE(names.contains("m/matrix"));
}

TEST_F(Checkpoint, OneOfVersionOneOpensWhole) {
  Model model(shared_world(), 6);
  const Loaded loaded = model->load(fixture("checkpoint-v1/library"));
  EXPECT_EQ(loaded.extra, "a few bytes");
  EXPECT_THAT(loaded.changes, ElementsAre());
  EXPECT_EQ(model->step_count(), 3);
  EXPECT_THAT(model->update_counts(), ElementsAre(3, 2, 3, 0, 3));
  EXPECT_EQ(values_in(model->loss_scale()), Values{8});
  const SafetensorsReader stored(fixture("checkpoint-v1/library/state-00000.safetensors"));
  for (const auto& entry : stored.entries()) {
    const std::string& name = entry.first;
    const std::map<std::string, Quantity> quantities{{"master", Quantity::master},
                                                     {"m", Quantity::m},
                                                     {"v", Quantity::v},
                                                     {"v_max", Quantity::v_max}};
    EXPECT_EQ(floats(state_of(*model, quantities.at(name.substr(0, name.find('/'))),
                              model->id_of(name.substr(name.find('/') + 1)))),
              stored.read(name));
  }
  // The clean steps before it count toward the scale's growth.
  model.step(5);
  EXPECT_EQ(values_in(model->loss_scale()), Values{16});
}

TEST_F(Checkpoint, TheFirstStepAfterALoadIsChecked) {
  ShardedAdamW optimizer(shared_world(), {callers("w", {1})});
  fill(optimizer.gradient(0), {1});
  optimizer.step();
  optimizer.save(folder / "saved");
  optimizer.step();
  EXPECT_EQ(optimizer.diagnostics().reference_checks, 1);
  EXPECT_THAT(optimizer.load(folder / "saved").changes, testing::IsEmpty());
  optimizer.step();
  EXPECT_EQ(optimizer.diagnostics().reference_checks, 2);
}

TEST_F(Checkpoint, R3MatchesParametersAndGroupsByNameAndTellsOfChanges) {
  Model first(shared_world());
  first.run({1, 4});
  first->save(path);
  Model turned(shared_world(), 5 * kBlockSize + 3, [](auto& parameters, Options& options) {
    std::ranges::reverse(parameters);
    std::ranges::reverse(options.groups);
  });
  EXPECT_THAT(turned->load(path).changes, ElementsAre());
  EXPECT_TRUE(turned.bits() == first.bits());

  Model changed(shared_world(), 5 * kBlockSize + 3, [](auto& parameters, Options& options) {
    options.groups[1].lr = 0.5;
    options.loss_scaling.dynamic = false;
    parameters[0].value = Flat{std::get<Flat>(parameters[0].value).shape};
  });
  EXPECT_THAT(changed->load(path).changes,
              ElementsAre("`loss_scaling.dynamic` was true, and is now false",
                          "`lr` of group slow was 0.05, and is now 0.5",
                          "`value` of matrix was bf16 with a master, and is now fp32"));
  EXPECT_EQ(values_in(changed->weight(0)), state_of(*first, Quantity::master, 0));
  EXPECT_EQ(values_in(changed->loss_scale()), Values{16});
}

TEST_F(Checkpoint, R3AnotherModelIsRefusedByName) {
  const auto expect_refusal = [](const std::string& words, const auto& change) {
    EXPECT_THAT(
        [&] { return Model(shared_world(), 6, change)->load(fixture("checkpoint-v1/library")); },
        throws<StateError>(words));
  };
  expect_refusal("has no other", [](auto& p, auto& /*o*/) { p[2].name = "other"; });
  expect_refusal("also has m/bare", [](auto& p, auto& /*o*/) { p.erase(p.begin() + 2); });
  expect_refusal("its bare has the shape [3], not [1, 3]", [](auto& p, auto& /*o*/) {
    p[2].value = Flat{{1, 3}};
    p[2].grad = Flat{{1, 3}};
  });
  expect_refusal("has no v_max/matrix", [](auto& /*p*/, Options& o) { o.adamw.amsgrad = true; });
}

TEST_F(Checkpoint, R5DamageIsRefusedByFileNameAndChangesNothing) {
  Model model(shared_world());
  model.run({1, 2});
  model->save(folder / "earlier");
  model.run({3, 4});
  model->save(folder / "sound");
  model.run({4, 5});
  const std::string before = model.bits();

  const std::vector<std::function<void(const fs::path&)>> harms{
      [](const fs::path& file) { flip(file, -1); },
      [](const fs::path& file) { flip(file, 30); },
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) - 1); },
      [](const fs::path& file) { fs::resize_file(file, 0); },
      [](const fs::path& file) { fs::remove(file); },
      [&](const fs::path& file) {
        fs::copy(fs::path(folder / "earlier") / file.filename(), file,
                 fs::copy_options::overwrite_existing);
      }};
  const auto expect_refusal = [&](const std::string& name, const auto& harm) {
    on_root([&] {
      fs::remove_all(path);
      fs::copy(folder / "sound", path);
      harm(path + "/" + name);
    });
    EXPECT_THAT([&] { return model->load(path); }, throws<CheckpointError>(path + "/" + name));
  };
  for (const auto& harm : harms) expect_refusal("state-00002.safetensors", harm);
  for (const auto& harm : std::span(harms).first(5)) expect_refusal("manifest.json", harm);
  expect_refusal("extra", [](const fs::path& file) { std::ofstream(file) << "x"; });
  EXPECT_TRUE(model.bits() == before);
}

TEST_F(Checkpoint, AFileThatIsOutOfReachIsNotTakenForDamage) {
  on_root([&] {
    fs::create_directory(path);
    fs::create_symlink("manifest.json", path + "/manifest.json");
  });
  EXPECT_THAT([&] { return Model(shared_world(), 6)->load(path); },
              throws<Error>("symbolic links"));
}

TEST_F(Checkpoint, ALaterVersionIsNotTakenForDamage) {
  on_root([&] {
    fs::copy(fixture("checkpoint-v1/library"), path);
    std::string text = read_file(path + "/manifest.json").replace(16, 32, 32, '0');
    text.replace(text.find("\"version\": 1") + 11, 1, "99");
    std::ofstream(path + "/manifest.json") << text.replace(16, 32, hash_of(text));
  });
  EXPECT_THAT([&] { return Model(shared_world(), 6)->load(path); },
              throws<StateError>("version 99"));
}

TEST_F(Checkpoint, AFolderKeepsTheNewestFallsBackLoudlyAndNeverBuriesAny) {
  std::vector<std::string> notices;
  WorldOptions options = hardware();
  options.notify = [&](const std::string& text) { notices.push_back(text); };
  const World own(MPI_COMM_WORLD, options);
  Model model(own, 6);
  model.start();
  {
    Checkpoints checkpoints(own, folder / "run");
    EXPECT_FALSE(checkpoints.resume(*model));
    for (const Index step : {1, 2, 3}) checkpoints.save(*model, step, std::to_string(step));
    EXPECT_THAT([&] { checkpoints.save(*model, 3); }, throws<UsageError>("at least 4"));
    EXPECT_THAT([&] { model->save(folder / "run/step-00000003"); }, throws<UsageError>("exists"));
  }
  on_root([&] {
    flip(folder / "run/step-00000003/state-00000.safetensors", -1);
    fs::create_directories(folder / "run/step-00000007.partial/half");
  });
  {
    Checkpoints checkpoints(own, folder / "run", 1);
    EXPECT_THAT([&] { checkpoints.save(*model, 9); }, throws<UsageError>("resume()"));
    EXPECT_EQ(checkpoints.resume(*model).value_or(Resumed{}).extra, "2");
    EXPECT_THAT(notices, testing::Contains(HasSubstr("step-00000003/state-00000.safetensors")));
    checkpoints.save(*model, 3);
  }
  EXPECT_THAT(names_in("run"), ElementsAre(".lock", "step-00000003", "step-00000003.damaged"));
  on_root([&] { fs::remove(folder / "run/step-00000003/extra"); });
  Checkpoints checkpoints(own, folder / "run");
  EXPECT_THAT([&] { return checkpoints.resume(*model); },
              throws<CheckpointError>("no checkpoint in"));
  EXPECT_THAT([&] { checkpoints.save(*model, 9); }, throws<UsageError>("resume()"));
}

TEST_F(Checkpoint, S14TheMasterKeepsUpdatesTooSmallForBf16AcrossASave) {
  for (const bool is_second_half : {false, true}) {
    ShardedAdamW optimizer(shared_world(), {callers("w", {1}, DType::bf16)},
                           {.adamw = {.lr = 1e-5, .weight_decay = 0}});
    if (is_second_half) static_cast<void>(optimizer.load(path));
    fill(optimizer.gradient(0), {1});
    for (int step = 0; step < 500; ++step) optimizer.step();
    if (!is_second_half) optimizer.save(path);
    EXPECT_NEAR(state_of(optimizer, Quantity::master, 0).front(), is_second_half ? 0.99 : 0.995,
                5e-5);
    EXPECT_EQ(values_in(optimizer.weight(0)), Values{is_second_half ? 0.98828125 : 0.99609375});
  }
}

TEST_F(Checkpoint, R9OneFlippedBitIsNamedByTheNextComparisonAndNeverSaved) {
  if (ranks() == 1) GTEST_SKIP() << "a lone rank has one copy";
  for (const char* name : {"matrix", "rare", "frozen"}) {
    if (zero_under_test() == 3 && name == std::string("matrix")) continue;  // It has one copy.
    Model model(shared_world(), 6,
                [](auto& /*parameters*/, Options& options) { options.compare_every = 2; });
    model.run({1, 2});
    if (rank() + 1 == ranks()) {
      void* last = matrix_view(model->weight(model->id_of(name))).address_of(5);
      Stream& stream = internals_of(context()).stream();
      const char flipped =
          static_cast<char>(download(stream, static_cast<char*>(last), 1).front() ^ 1);
      stream.copy_now(last, &flipped, 1);
    }
    const auto is_named = throws<Error>(
        fmt::format("the weights of {} on rank {} differ from those on rank", name, ranks() - 1));
    EXPECT_THAT([&] { model->save(path); }, is_named);
    EXPECT_THAT([&] { model.step(2); }, is_named);
  }
  EXPECT_THAT(names_in(""), ElementsAre());
}

TEST(Stop, OneRanksWishShowsOnAllAndChangesNothing) {
  ShardedAdamW optimizer(shared_world(), {});
  const StepReport report = optimizer.step({.stop = rank() + 1 == ranks()});
  EXPECT_TRUE(report.stop_requested() && !report.skipped());
  EXPECT_FALSE(optimizer.step().stop_requested());
}

}  // namespace
}  // namespace lockstep::test
