// Decides when a group has stopped moving for long enough to warn of it, and to act on it.
#pragma once

#include <optional>
#include <vector>

#include "coordinator/diagnosis/stacks.h"
#include "coordinator/diagnosis/warning_board.h"

namespace rollcall::coordinator {

// A task that has been unheard for longer is no witness: its last report says nothing of the
// present.
absl::Duration StaleReportAge(const Job& job);

class StallWatch {
 public:
  StallWatch(const Job& job, WarningBoard& board) : job_(job), board_(board) {}

  // Call it first at each scan. Takes in the members' pace and stacks, and returns the witnesses.
  std::vector<Member> Survey(const std::vector<Member>& members);
  // Raises and clears the warning. Returns a verdict once it is time to end the generation.
  std::optional<Verdict> Inspect(const std::vector<Member>& witnesses);
  // A rank that is thawed gets as long to move as if it had just made progress.
  void NoteThaw() { thawed_ = job_.now; }
  // For a generation that has ended.
  void Reset();

  Stacks& stacks() { return stacks_; }
  const Stacks& stacks() const { return stacks_; }
  // The stall that the group is in, or was in a moment ago with no step since. Null if none.
  const v1::Incident* RecentStall() const;
  bool NoStepSinceWarning() const;
  // No step ends, but the ranks that hold the group up seem to be at work.
  bool working() const { return working_; }
  Instant LastProgress() const { return std::max(job_.LastProgress(), thawed_); }
  // Infinite if stalls are not acted on.
  absl::Duration HangTimeout() const;
  // As HangLimit, unless the job is known not to be protected at present.
  absl::Duration HangLimitOf(const std::vector<Member>& members) const;
  // How long a rank that is frozen, or a task that is silent while its peers wait, is given.
  absl::Duration TimeToReplace() const;

 private:
  // How long the ranks that are being waited for may go without progress, by their phases.
  struct Budget {
    absl::Duration time;
    bool for_start_up = false;
  };

  std::optional<Verdict> InspectProgress(const std::vector<Member>& witnesses);
  // Whether the ranks that hold the group up look healthy at this moment.
  bool ShowWork(const std::vector<Member>& witnesses) const;
  // Whether work that is slow by nature explains the lack of progress.
  bool IsExcused(const std::vector<Member>& witnesses, absl::Duration stalled) const;
  std::optional<Verdict> InspectHoldUp(const std::vector<Member>& witnesses,
                                       absl::Duration stalled);
  // Whether to go back to the safe step now, although the hang timeout has not passed.
  bool IsWorthARestart(const std::vector<Member>& witnesses, absl::Duration stalled) const;
  // For ranks that have no way to show progress, or none yet.
  std::optional<Verdict> InspectStillness(const std::vector<Member>& witnesses);
  // Zero unless the ranks' stacks and use of the CPU have stood still for long enough to warn.
  absl::Duration StillFor(const std::vector<Member>& witnesses) const;
  // Returns the verdict if it is `overdue`, has been warned of and has its stacks.
  std::optional<Verdict> WarnOrAct(Verdict verdict, bool overdue);
  void Clear();
  void AttachStacks();

  bool Unheard(const Task& task) const;
  Budget PhaseBudget(const std::vector<Member>& members) const;
  // Infinite unless the user has set one.
  absl::Duration GivenHangTimeout() const;
  absl::Duration StartUpBudget() const;
  absl::Duration TimeToWarn() const;
  absl::Duration TimeToAct(const Budget& budget) const;

  const Job& job_;
  WarningBoard& board_;
  absl::Duration longest_step_;
  absl::Duration group_timeout_;
  // The longest time without movement that ended with no action from Rollcall.
  absl::Duration longest_stillness_;
  absl::Duration stillness_;
  Instant thawed_;
  // The last time at which IsExcused held.
  std::optional<Instant> excused_;
  // The last time at which they showed work or waited for storage, and whether that is recent.
  std::optional<Instant> worked_;
  bool working_ = false;
  // Since the last progress, some rank has been seen in its model's forward pass.
  bool evaluating_ = false;

  Stacks stacks_{job_.tasks};
  // Set while the warning waits for stacks: those of all ranks, or one culprit's.
  std::optional<Instant> stacks_asked_;
  std::optional<Rank> stack_wanted_;
  // The job's step when the ranks were last seen to move.
  uint64_t step_ = 0;
  struct PastStall {
    v1::Incident warning;
    uint64_t step = 0;
    Instant cleared;
  };
  std::optional<PastStall> past_stall_;
};

}  // namespace rollcall::coordinator
