// What the --device flag of Rollcall's own rank programs means.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <optional>
#include <string>

namespace rollcall::rank {

struct GpuChoice {
  // For JobOptions::gpu. Unset is the CPU.
  std::optional<int> ordinal;
  // Why "auto" came to the CPU. Otherwise empty.
  std::string obstacle;
};

// `device` is "auto", "cpu" or "cuda". The GPU is the one of LOCAL_RANK, and is chosen if `open`
// succeeds on it and NCCL is usable. BadInput if it is not, and the CPU is no way out.
absl::StatusOr<GpuChoice> ChooseGpu(const std::string& device,
                                    const std::function<absl::Status(int ordinal)>& open);

}  // namespace rollcall::rank
