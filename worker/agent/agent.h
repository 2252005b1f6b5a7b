// The agent process: the core, joined to the coordinator, the ranks, signals and the clock.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/rpc/failover.h"
#include "common/rpc/token.h"
#include "common/spec/cluster_spec.h"
#include "worker/agent/numa_binding.h"
#include "worker/agent/rank_output.h"
#include "worker/checkpoint/branches.h"

namespace rollcall::agent {

// How to count a task's ranks, where no number is given.
enum class OneRankFor { kGpuElseTask, kGpuElseCpu, kGpu, kCpu };

// For which commands processes are kept waiting to become the next ranks.
enum class Preload { kNever, kIfProtected, kAlways };

struct Options {
  std::string job;
  // Unset only with `any_task`.
  std::optional<TaskName> task;
  std::optional<ClusterSpec> spec;
  // With an open spec: the agent takes whichever task is free, and `task` is only a preference.
  bool any_task = false;
  // With an open spec: the address by which others reach this host. Empty takes the route's.
  std::string local_address;
  HostPort coordinator;
  // Set if the job has several coordinators. The leader is then dialled in place of `coordinator`.
  std::optional<Failover> failover;
  Credentials credentials;
  // Empty runs rollcall-train.
  std::vector<std::string> command;
  // The flags that another agent of this job would need too, for the advice that people get.
  std::vector<std::string> common_flags;
  std::variant<OneRankFor, int> nproc = OneRankFor::kGpuElseTask;
  std::optional<NumaBinding> numa_binding;
  // For TORCHELASTIC_RUN_ID. Empty takes the run's own id.
  std::string rendezvous_id;
  OutputOptions output;
  // Keep the ranks' logs in the user's state folder.
  bool record = true;
  absl::Duration join_timeout;
  // Log only warnings and errors.
  bool quiet = false;
  Preload preload = Preload::kIfProtected;
  // Protect Trainer and Lightning with no call from the script.
  bool protect = false;
  // Where protected ranks' snapshots are saved, and how often. With no path, nowhere.
  checkpoint::Folder checkpoints;
  absl::Duration checkpoint_every = absl::Minutes(1);
};

// Runs until the job ends, and returns the exit status.
absl::StatusOr<int> Run(Options options);

}  // namespace rollcall::agent
