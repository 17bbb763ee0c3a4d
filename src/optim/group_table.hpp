#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/device_array.hpp"
#include "lockstep/options.hpp"
#include "optim/step_context.hpp"

namespace lockstep {

/// `defaults`, but for what the group gives.
GroupSettings resolve(const Group& group, const AdamW& defaults);
/// The settings by group number: 0 is for the parameters in no group, and `options.groups` follow.
std::vector<GroupSettings> resolve_groups(const Options& options);
std::optional<std::int32_t> find_group(const Options& options, std::string_view name);

/// A whole number that two ranks share if their options for a step agree.
double fingerprint_of(const StepOptions& step);

/// Keeps the groups' settings the same on the host and on the device.
class GroupTable {
 public:
  GroupTable(const StepContext& context, const Options& options);

  const GroupSettings& operator[](std::int32_t group) const { return settings_[group]; }
  /// With all that set() has changed.
  const Options& options() const { return options_; }
  const GroupSettings* on_device() const { return table_.data(); }
  /// Takes effect in stream order. If it throws, nothing has changed.
  void set(const Group& changes);
  const double* fingerprint_on_device() const { return fingerprint_.data(); }

 private:
  StepContext context_;
  Options options_;
  std::vector<GroupSettings> settings_;
  DeviceArray<GroupSettings> table_;
  DeviceArray<double> fingerprint_;
};

}  // namespace lockstep
