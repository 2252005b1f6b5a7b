// Warns of what is wrong with a job that keeps moving: a slow rank, a loss that is not finite,
// ranks that each train alone, and saves that fail. None of these ends a generation.
#pragma once

#include <optional>
#include <vector>

#include "coordinator/diagnosis/warning_board.h"

namespace rollcall::coordinator {

class TrainingWatch {
 public:
  TrainingWatch(const Job& job, WarningBoard& board) : job_(job), board_(board) {}

  void Inspect(const std::vector<Member>& members);
  // `witnesses` are the members whose agents have reported lately. A rank must stay slow for
  // `patience` of the time up to `last_progress`.
  void InspectSpeed(const std::vector<Member>& witnesses, Instant last_progress,
                    absl::Duration patience);
  // For a generation that has ended.
  void Reset();

 private:
  void InspectSaves(const std::vector<Member>& members);
  void InspectProtection(const std::vector<Member>& members);
  void InspectLoss(const std::vector<Member>& members);
  void InspectIgnoredBadStep(const std::vector<Member>& members);
  void InspectGroup(const std::vector<Member>& members);

  const Job& job_;
  WarningBoard& board_;
  std::optional<Rank> slow_rank_;
  Instant slow_since_;
  std::optional<Instant> not_finite_since_;
  std::optional<Instant> bad_step_since_;
  // The warning that the job is not protected stays until another step is safe.
  uint64_t safe_when_unprotected_ = 0;
};

}  // namespace rollcall::coordinator
