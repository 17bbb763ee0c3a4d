// A whole update rule, SGD with momentum, which nothing outside this file knows of.

#include <gmock/gmock.h>

#include <cfloat>
#include <cmath>

#include "checkpoint/load.hpp"
#include "checkpoint/save.hpp"
#include "ranks/rig.hpp"

namespace lockstep::test {
namespace {

/// b = beta1 * b + g, and w -= lr * b. A rule for real use would launch a kernel: this one computes
/// on the host, so that it runs on any device.
class SgdUpdater final : public Updater {
 public:
  SgdUpdater(const StepContext& context, const UpdatePlan& plan, float fault)
      : context_(context),
        plan_(plan),
        fault_(fault),
        scratch_(context.device.allocate(bytes_of<float>(kBlockSize))) {}

  void prepare() override { factors_ = fetch(plan_.factors); }

  void apply(const UpdateArrays& arrays) override {
    const BlockArray& master = arrays.master.flat != nullptr ? arrays.master : arrays.weights;
    for (Index index = 0; index < arrays.blocks.count; ++index) {
      const Block* block = arrays.blocks.table + index;
      const std::int32_t tensor = fetch(block).tensor;
      if (fetch(plan_.update_numbers + tensor) == 0) continue;
      const GroupSettings settings = fetch(plan_.groups + fetch(plan_.tensors + tensor).group);
      const auto scale = static_cast<float>(factors_.unscale * factors_.clip);
      const auto rate = static_cast<float>(settings.lr * factors_.rate);
      const std::vector<float> gradient = read(arrays.gradients, block);
      std::vector<float> buffer = read(arrays.slots[0], block);
      std::vector<float> weight = read(master, block);
      for (std::size_t i = 0; i < weight.size(); ++i) {
        buffer[i] = static_cast<float>(settings.beta1) * buffer[i] + fault_ * scale * gradient[i];
        weight[i] -= rate * buffer[i];
      }
      write(buffer, arrays.slots[0], block);
      write(weight, master, block);
      write(weight, arrays.weights, block);
    }
  }

 private:
  template <class T>
  T fetch(const T* value) const {
    return download(context_.stream, value, 1).front();
  }

  BlockArray scratch_for(const Block* block) const {
    return {scratch_.data(), DType::fp32, fetch(block).position};
  }

  std::vector<float> read(const BlockArray& from, const Block* block) const {
    context_.ops.copy_blocks({{block, 1}, from, scratch_for(block)}, context_.stream);
    return download(context_.stream, scratch_.as<float>(), fetch(block).length);
  }

  void write(const std::vector<float>& values, const BlockArray& to, const Block* block) const {
    context_.stream.copy_now(scratch_.data(), values.data(), bytes_of<float>(std::ssize(values)));
    context_.ops.copy_blocks({{block, 1}, scratch_for(block), to}, context_.stream);
  }

  StepContext context_;
  UpdatePlan plan_;
  float fault_;
  Buffer scratch_;
  StepFactors factors_;
};

class Sgd final : public UpdateRule {
 public:
  /// Its updater multiplies the gradient by `fault`.
  explicit Sgd(float fault = 1) : fault_(fault) {}

  std::string_view name() const override { return "SGD"; }
  std::span<const StateSlot> slots() const override { return {&kMomentum, 1}; }
  double largest_gradient() const override { return 0x1p100; }

  std::unique_ptr<Updater> make_updater(const UpdaterContext& context,
                                        const UpdatePlan& plan) const override {
    return std::make_unique<SgdUpdater>(context, plan, fault_);
  }

  std::vector<reference::Expected> expect_slot(std::size_t /*slot*/, std::span<const double> old,
                                               const ReferenceUpdate& update) const override {
    return reference::expect_each(old.size(), [&](std::size_t i) {
      return sum_of(update.settings.beta1 * old[i], update.gradient[i]);
    });
  }

  std::vector<reference::Expected> expect_master(std::span<const double> old,
                                                 const ReferenceUpdate& update) const override {
    return reference::expect_each(old.size(), [&](std::size_t i) {
      return sum_of(old[i], -update.settings.lr * update.new_slots[0][i]);
    });
  }

 private:
  static constexpr StateSlot kMomentum{"velocity", "the momentum"};

  static reference::Expected sum_of(double first, double second) {
    return {first + second, 4 * reference::kRounding * (std::abs(first) + std::abs(second)) +
                                reference::kUnderflow};
  }

  float fault_;
};

std::vector<ParamSpec> sgd_tensors() { return {{"w", {2 * kBlockSize + 5}}, {"b", {3}}}; }

Options sgd_options(bool sharded = true) {
  Options options = test_options();
  options.adamw = {.lr = 0.25, .beta1 = 0.5};
  options.sharded = sharded;
  return options;
}

StepResult step_on(Rig& rig, double gradient) {
  return rig.step({Values(sgd_tensors()[0].size(), gradient), Values(3, gradient)});
}

TEST(UpdateRule, SgdTrainsUnderTheGuardAndTheReferenceCheck) {
  const Sgd sgd;
  for (const int variant : {0, 1, 2}) {
    Rig rig(sgd_tensors(), sgd_options(variant != 1),
            {.weight_dtype = variant == 0 ? DType::bf16 : DType::fp32,
             .callers = variant == 2,
             .first_weight = 1,
             .rule = &sgd});
    step_on(rig, 2);
    EXPECT_EQ(step_on(rig, kNan).skip, SkipReason::not_finite);
    EXPECT_EQ(step_on(rig, 0x1p101).skip, SkipReason::too_large);
    step_on(rig, 3);
    EXPECT_TRUE(
        are_close(rig.state("velocity", 0), Values(sgd_tensors()[0].size(), 0.5 * 2 + 3), 1e-6));
    EXPECT_TRUE(are_close(rig.weights(1), Values(3, 1 - 0.25 * 2 - 0.25 * 4), 1e-6));
    EXPECT_FALSE(step_on(rig, 0x1p70).skipped()) << "only AdamW squares it";
    EXPECT_EQ(rig.optimizer.reference_checks(), 5);
    EXPECT_EQ(rig.optimizer.storage().bytes(),
              Storage::bytes(rig.optimizer.layout(), sgd_options(variant != 1)));
  }
}

TEST(UpdateRule, TheReferenceCheckNamesAFaultInSgd) {
  const Sgd faulty(1.001F);
  Rig rig(sgd_tensors(), sgd_options(), {.rule = &faulty});
  EXPECT_THAT([&] { step_on(rig, 2); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("the momentum of w, element 0")));
}

TEST(UpdateRule, SgdResumesFromItsCheckpointWhichAdamWRefuses) {
  const Sgd sgd;
  const SharedFolder folder;
  Rig unbroken(sgd_tensors(), sgd_options(), {.weight_dtype = DType::bf16, .rule = &sgd});
  step_on(unbroken, 2);
  checkpoint::plan_save(unbroken.optimizer.state_to_save(), folder / "sgd", {}, "")->write(world());
  step_on(unbroken, -3);

  Rig resumed(sgd_tensors(), sgd_options(false),
              {.weight_dtype = DType::bf16, .first_weight = 0, .rule = &sgd});
  checkpoint::load(resumed.optimizer.state_to_load(), folder / "sgd", {});
  resumed.optimizer.resume();
  step_on(resumed, -3);
  for (const ParamId id : {0, 1}) {
    EXPECT_EQ(resumed.weights(id), unbroken.weights(id));
    for (const char* name : {"master", "velocity"})
      EXPECT_EQ(resumed.state(name, id), unbroken.state(name, id));
  }

  Rig adamw(sgd_tensors(), sgd_options());
  EXPECT_THAT([&] { checkpoint::load(adamw.optimizer.state_to_load(), folder / "sgd", {}); },
              testing::ThrowsMessage<StateError>(testing::HasSubstr("it has no m/w")));
}

}  // namespace
}  // namespace lockstep::test
