// Watches a running generation for faults that end no process: silence, exceptions whose ranks live
// on, and frozen and stuck ranks. It warns early, and gives a verdict late.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/diagnosis/stall_watch.h"
#include "coordinator/diagnosis/training_watch.h"
#include "coordinator/diagnosis/warning_board.h"

namespace rollcall::coordinator {

class Watch {
 public:
  explicit Watch(const Job& job) : job_(job) {}

  // Raises and clears warnings. Returns a verdict once it is time to end the generation.
  std::optional<Verdict> Inspect(const std::vector<Member>& members);
  // Clears the warnings of a generation that has ended.
  void Reset();

  WarningBoard& board() { return board_; }
  Stacks& stacks() { return stalls_.stacks(); }
  const Stacks& stacks() const { return stalls_.stacks(); }

  bool unprotected() const { return board_.Find(Topic::kProtection) != nullptr; }
  // Something is known that would keep the ranks from a snapshot that can be trusted.
  bool KeepsRanksFromSnapshot() const;
  bool stalled() const { return board_.Find(Topic::kStall) != nullptr; }
  // Slow work, such as an evaluation, is no time lost.
  bool losing_time() const { return stalled() && !stalls_.working(); }
  bool any_silent() const { return board_.Find(Topic::kSilence) != nullptr; }
  const v1::Incident* RecentStall() const { return stalls_.RecentStall(); }
  Instant LastProgress() const { return stalls_.LastProgress(); }
  absl::Duration HangTimeout() const { return stalls_.HangTimeout(); }
  // The same, or the earlier time at which a protected job is restarted for a first pause.
  absl::Duration TimeToActOnHang(const std::vector<Member>& members) const {
    return std::min(HangTimeout(), stalls_.HangLimitOf(members));
  }
  // The open warnings that the closing message should repeat, each after a space.
  std::string Remarks() const;

 private:
  // `witnesses` are the members whose agents have reported lately.
  std::optional<Verdict> InspectSilence(const std::vector<Member>& witnesses);
  std::optional<Verdict> InspectExceptions(const std::vector<Member>& witnesses);
  std::optional<Verdict> InspectFrozen(const std::vector<Member>& witnesses);
  // A stop ends a command's ranks one by one, and what is left of them would mislead.
  bool StopHidesEvidence(const std::vector<Member>& members) const;

  const Job& job_;
  WarningBoard board_{job_};
  StallWatch stalls_{job_, board_};
  TrainingWatch training_{job_, board_};

  std::optional<Instant> raised_since_;
  std::optional<Instant> frozen_since_;
  // The last time at which a debugger held a rank.
  Instant debugged_;
};

}  // namespace rollcall::coordinator
