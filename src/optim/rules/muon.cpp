#include "optim/rules/muon.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <string>

#include "optim/option_checks.hpp"
#include "optim/rules/muon_reference.hpp"
#include "optim/rules/muon_trace.hpp"
#include "optim/rules/muon_updater.hpp"

namespace lockstep {
namespace {

class MuonRule final : public UpdateRule {
 public:
  MuonRule(DType iterations, DType momentum)
      : dtype_(iterations),
        name_(fmt::format("Muon in {}{}", name_of(iterations),
                          momentum == DType::fp32 ? "" : ", on bf16 moments")),
        slot_{"momentum", "the momentum", momentum} {}

  std::string_view name() const override { return name_; }
  std::span<const StateSlot> slots() const override { return {&slot_, 1}; }
  /// One over a matrix's norm must be a normal fp32 number.
  double largest_gradient() const override { return 0x1p90; }

  Index staging_bytes(const ParamLayout& layout, const Options& options) const override {
    return muon_staging_bytes(MuonPlan(layout, *this, zero_stage(options)), dtype_);
  }
  Index trace_bytes(const ParamLayout& layout, const Options& options) const override {
    return MuonTrace::most_bytes(MuonPlan(layout, *this, zero_stage(options)), dtype_,
                                 options.check_bytes);
  }
  std::unique_ptr<Updater> make_updater(const UpdaterContext& context,
                                        const UpdatePlan& plan) const override {
    return make_muon_updater(context, plan, *this, dtype_);
  }

  std::vector<reference::Expected> expect_slot(std::size_t /*slot*/, std::span<const double> old,
                                               const ReferenceUpdate& update) const override {
    const reference::MuonUpdate muon(update.settings, update.shape);
    return reference::expect_each(
        old.size(), [&](std::size_t i) { return muon.momentum(old[i], update.gradient[i]); });
  }
  std::vector<reference::Expected> expect_transform_input(
      const ReferenceUpdate& update) const override {
    const reference::MuonUpdate muon(update.settings, update.shape);
    return reference::expect_each(update.gradient.size(), [&](std::size_t i) {
      return muon.direction(update.new_slots[0][i], update.gradient[i]);
    });
  }
  std::vector<reference::Expected> expect_master(std::span<const double> old,
                                                 const ReferenceUpdate& update) const override {
    const reference::MuonUpdate muon(update.settings, update.shape);
    return reference::expect_each(
        old.size(), [&](std::size_t i) { return muon.master(old[i], update.transformed[i]); });
  }

 private:
  DType dtype_;
  std::string name_;
  StateSlot slot_;
};

}  // namespace

const UpdateRule& muon_rule(DType iterations, DType momentum) {
  static const std::array rules{
      MuonRule(DType::fp32, DType::fp32), MuonRule(DType::bf16, DType::fp32),
      MuonRule(DType::fp32, DType::bf16), MuonRule(DType::bf16, DType::bf16)};
  return rules[(iterations == DType::fp32 ? 0 : 1) + (momentum == DType::fp32 ? 0 : 2)];
}

}  // namespace lockstep
