// The reference job: synchronous data-parallel training of the model, as a resident rank.
#pragma once

#include <absl/status/status.h>

#include <optional>
#include <string>

#include "rollcall/job.h"
#include "worker/train/model.h"

namespace rollcall::train {

struct Options {
  std::string data = kDefaultData;
  // Unset: one epoch.
  std::optional<uint64_t> steps;
  // For each rank of the full group.
  uint64_t batch = 64;
  float rate = 0.05F;
  float momentum = 0.9F;
  uint64_t seed = 1;
  ModelShape shape;
  // "auto", "cpu" or "cuda".
  std::string device = "auto";
  std::string trace;
  JobOptions job;
};

absl::Status Train(Options options);

}  // namespace rollcall::train
