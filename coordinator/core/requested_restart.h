// `rollcall restart`: brings the ranks to a snapshot, and starts them with the program as it is
// now.
//
//   preparing ──► starting ──► done
//       ▲             │ the new code fails before its first step
//       └──────── waiting ──► the job saves and fails, after --restart-wait
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <vector>

#include "coordinator/core/safe_step.h"
#include "coordinator/diagnosis/watch.h"

namespace rollcall::coordinator {

class RequestedRestart {
 public:
  // All that a restarted coordinator needs is in `record`.
  RequestedRestart(const Job& job, v1::RestartRecord& record, SafeStep& safe_step,
                   const Watch& watch, Journal& journal)
      : job_(job), record_(record), safe_step_(safe_step), watch_(watch), journal_(journal) {}

  // Also for a drill, which Drill then carries out. Gives a sentence for the user.
  absl::StatusOr<std::string> Ask(uint64_t id, bool drill);

  bool is_preparing() const { return IsIn(v1::RestartStatus::RESTART_PREPARING); }
  // No generation is to be formed.
  bool is_waiting() const { return IsIn(v1::RestartStatus::RESTART_WAITING); }
  // The generation runs a new version that has taken no step, so a refusal must not end the job.
  bool is_on_trial() const { return record_.unproven() && !job_.run.stop(); }

  // While it is preparing: says whether to end the generation now.
  bool IsReady();
  // For the running stage. Gives a verdict if the new code has ended without training.
  std::optional<Verdict> FollowNewVersion(const std::vector<Member>& members);
  // Call it with a generation's first fault. True if the new code is to blame: the job then waits.
  bool TakeBlame(const v1::Incident& fault, const std::vector<Member>& members);
  // While it is waiting: why the job is to fail now, as sentences. Otherwise empty.
  std::string WhyGiveUp() const;

  // Call both as a generation is formed, the first before anything else is planned.
  void BeginVersionIfAsked();
  void Plan(std::vector<v1::SnapshotPlan>& plans) const;

 private:
  bool IsIn(v1::RestartStatus::State state) const;
  void Enter(v1::RestartStatus::State state, v1::Event::Level level, const std::string& summary);

  const Job& job_;
  v1::RestartRecord& record_;
  SafeStep& safe_step_;
  const Watch& watch_;
  Journal& journal_;
  // Why the new code has failed. A restarted coordinator has that only in the incident.
  std::string failure_;
};

}  // namespace rollcall::coordinator
