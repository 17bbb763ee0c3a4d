#include "optim/rules/adamw.hpp"

#include <algorithm>

#include "core/device_array.hpp"
#include "optim/rules/adamw_reference.hpp"

namespace lockstep {
namespace {

enum AdamWSlot : std::uint8_t { kFirstMoment, kSecondMoment, kLargestSecondMoment };

constexpr std::array kAdamWSlots{StateSlot{"m", "the first moment m"},
                                 StateSlot{"v", "the second moment v", DType::fp32, false},
                                 StateSlot{"v_max", "the largest v", DType::fp32, false}};

class AdamWUpdater final : public Updater {
 public:
  AdamWUpdater(const StepContext& context, const UpdatePlan& plan)
      : context_(context),
        plan_(plan),
        coefficients_(context.device, context.stream,
                      std::vector<UpdateCoefficients>(plan.tensor_count)) {}

  void prepare() override {
    context_.ops.prepare_adamw(plan_, coefficients_.data(), context_.stream);
  }

  void apply(const UpdateArrays& arrays) override {
    context_.ops.adamw({.blocks = arrays.blocks,
                        .coefficients = coefficients_.data(),
                        .gradients = arrays.gradients,
                        .weights = arrays.weights,
                        .m = arrays.slots[kFirstMoment],
                        .v = arrays.slots[kSecondMoment],
                        .v_max = arrays.slots[kLargestSecondMoment],
                        .master = arrays.master},
                       context_.stream);
  }

 private:
  StepContext context_;
  UpdatePlan plan_;
  DeviceArray<UpdateCoefficients> coefficients_;
};

class AdamWRule final : public UpdateRule {
 public:
  explicit AdamWRule(bool amsgrad) : amsgrad_(amsgrad) {}

  std::string_view name() const override { return amsgrad_ ? "AdamW with AMSGrad" : "AdamW"; }
  std::span<const StateSlot> slots() const override {
    return std::span(kAdamWSlots).first(amsgrad_ ? 3 : 2);
  }
  /// v averages squares, so it stays finite as long as every square does, with room to round.
  double largest_gradient() const override { return 0x1p63; }

  std::unique_ptr<Updater> make_updater(const StepContext& context,
                                        const UpdatePlan& plan) const override {
    return std::make_unique<AdamWUpdater>(context, plan);
  }

  std::vector<reference::Expected> expect_slot(std::size_t slot, std::span<const double> old,
                                               const ReferenceUpdate& update) const override {
    const reference::AdamWUpdate adamw(update.settings, update.number);
    return reference::expect_each(old.size(), [&](std::size_t i) {
      if (slot == kFirstMoment) return adamw.m(old[i], update.gradient[i]);
      if (slot == kSecondMoment) return adamw.v(old[i], update.gradient[i]);
      return reference::Expected{std::max(old[i], update.new_slots[kSecondMoment][i])};
    });
  }

  std::vector<reference::Expected> expect_master(std::span<const double> old,
                                                 const ReferenceUpdate& update) const override {
    const reference::AdamWUpdate adamw(update.settings, update.number);
    const std::vector<double>& m = update.new_slots[kFirstMoment];
    const std::vector<double>& v =
        update.new_slots[amsgrad_ ? kLargestSecondMoment : kSecondMoment];
    return reference::expect_each(old.size(),
                                  [&](std::size_t i) { return adamw.master(old[i], m[i], v[i]); });
  }

 private:
  bool amsgrad_;
};

}  // namespace

const UpdateRule& adamw_rule(bool amsgrad) {
  static const AdamWRule plain(false);
  static const AdamWRule with_maximum(true);
  return amsgrad ? with_maximum : plain;
}

}  // namespace lockstep
