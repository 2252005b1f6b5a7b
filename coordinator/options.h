#pragma once

#include <absl/time/time.h>

#include <optional>
#include <string>

#include "common/heartbeats.h"
#include "common/ids.h"
#include "common/spec/cluster_spec.h"
#include "proto/status.pb.h"

namespace rollcall::coordinator {

// What a protected job does about a bad step that is bad again when it is taken again. With kIgnore
// it does not go back at all.
enum class OnBadStep { kStop, kSkip, kIgnore };

struct Options {
  std::string job = "default";
  ClusterSpec spec;
  // The only run that this coordinator serves. Unset: a new one, or whichever is under way.
  std::optional<RunId> run;
  // Unset: 10 for resident or protected ranks, and 0 for other commands.
  std::optional<int> max_restarts;
  // Unset: every task but the spares.
  std::optional<int> min_tasks;
  // The group has this many tasks fewer than the spec.
  int spares = 0;
  absl::Duration join_timeout = absl::Minutes(10);
  // How long a job that could start without some tasks waits for them.
  absl::Duration last_call = absl::Seconds(30);
  // Unset: 5 s, and more for a job of thousands of tasks.
  std::optional<absl::Duration> heartbeat_timeout;
  // Unset: learned for resident and protected ranks, and off for other commands.
  std::optional<absl::Duration> hang_timeout;
  // Unset: 10 min, and acted on only where stalls are.
  std::optional<absl::Duration> startup_timeout;
  absl::Duration stop_timeout = kUsualStopTimeout;
  // A protected job goes on although the replay check has shown that state was missed.
  bool allow_inexact = false;
  OnBadStep on_bad_step = OnBadStep::kStop;
  // How long a job whose new code has failed waits for another `rollcall restart`.
  absl::Duration restart_wait = absl::Minutes(10);
  // This coordinator, if it was elected through etcd.
  std::optional<v1::Leader> leader;
};

}  // namespace rollcall::coordinator
