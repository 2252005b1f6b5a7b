// `rollcall restart --drill`: has an agent kill a rank, and lets the job recover as from any fault.
#pragma once

#include <vector>

#include "coordinator/core/safe_step.h"
#include "coordinator/job.h"

namespace rollcall::coordinator {

class Drill {
 public:
  Drill(const Job& job, v1::RestartRecord& record, SafeStep& safe_step)
      : job_(job), record_(record), safe_step_(safe_step) {}

  // For the running stage. `is_recovering` says that some fault is open.
  void Advance(const std::vector<Member>& members, bool is_recovering);
  // Call it with the first fault of a generation that is ending, or null.
  void OnEndOfGeneration(const v1::Incident* fault);

 private:
  bool IsIn(v1::RestartStatus::State state) const;
  void Prepare(const std::vector<Member>& members);

  const Job& job_;
  v1::RestartRecord& record_;
  SafeStep& safe_step_;
  // The job's step when the snapshots were paused.
  std::optional<uint64_t> paused_at_;
};

// The rank process of this task that its agent is to kill, or zero.
Launch DrillTargetOf(const Job& job, const Task& task);
// If the fault is a drill's doing, makes its incident say so.
void MarkIfDrill(const Job& job, v1::Incident& fault);

}  // namespace rollcall::coordinator
