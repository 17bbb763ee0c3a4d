#pragma once

#include <string>
#include <vector>

#include "io/json.hpp"
#include "train/train_plan.hpp"

// A run's place in its data, as its checkpoints record it.

namespace lockstep {

struct DataPlace {
  Index sequences = 0;
  std::vector<SourcePlace> sources{};
};

/// For a mixture.
Json record_sources(const TrainPlan& plan, const std::vector<SourcePlace>& places);

/// Each source that the record knows goes on where it was, whatever the weights are now, and any
/// other starts at its beginning. `checkpoint` is for messages.
DataPlace place_in_data(const Json& record, const TrainPlan& plan, const std::string& checkpoint,
                        const Notify& notify);

}  // namespace lockstep
