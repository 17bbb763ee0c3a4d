#include "optim/rules/adamw.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <string>

#include "core/device_array.hpp"
#include "optim/rules/adamw_reference.hpp"

namespace lockstep {
namespace {

enum AdamWSlot : std::uint8_t { kFirstMoment, kSecondMoment, kLargestSecondMoment };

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
                        .master = arrays.master,
                        .update_numbers = plan_.update_numbers,
                        .seed = plan_.seed},
                       context_.stream);
  }

 private:
  StepContext context_;
  UpdatePlan plan_;
  DeviceArray<UpdateCoefficients> coefficients_;
};

class AdamWRule final : public UpdateRule {
 public:
  AdamWRule(bool amsgrad, DType moments)
      : amsgrad_(amsgrad),
        name_(fmt::format("AdamW{}{}", amsgrad ? " with AMSGrad" : "",
                          moments == DType::fp32 ? "" : ", on bf16 moments")),
        slots_{{{"m", "the first moment m", moments},
                {"v", "the second moment v", moments, false},
                {"v_max", "the largest v", moments, false}}} {}

  std::string_view name() const override { return name_; }
  std::span<const StateSlot> slots() const override {
    return std::span(slots_).first(amsgrad_ ? 3 : 2);
  }
  /// v averages squares, so it stays finite as long as every square does, with room to round.
  double largest_gradient() const override { return 0x1p63; }

  std::unique_ptr<Updater> make_updater(const UpdaterContext& context,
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
  std::string name_;
  std::array<StateSlot, 3> slots_;
};

}  // namespace

const UpdateRule& adamw_rule(bool amsgrad, DType moments) {
  static const std::array rules{AdamWRule(false, DType::fp32), AdamWRule(true, DType::fp32),
                                AdamWRule(false, DType::bf16), AdamWRule(true, DType::bf16)};
  return rules[(amsgrad ? 1 : 0) + (moments == DType::fp32 ? 0 : 2)];
}

}  // namespace lockstep
