// All that depends on how the job's ranks recover from a fault. A job starts out with restarted
// ranks, and changes once, when the first rank says that it is resident or protected.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/diagnosis/watch.h"
#include "coordinator/job.h"

namespace rollcall::coordinator {

class Recovery {
 public:
  // Whether a generation got further than the one before it.
  enum class Progress { kMade, kNone, kUnknown };

  // Where training went on after a fault.
  struct Resumption {
    uint64_t step = 0;
    // Nothing if the ranks do not say where they went on from.
    std::optional<uint64_t> steps_lost;
    // A sentence for people, without its full stop.
    std::string action;
    // False if the ranks have only been started, and cannot be seen to train.
    bool seen = true;
    // Of a rank that has taken a step, if it has timed itself.
    v1::StartUp start_up;
  };

  virtual ~Recovery() = default;
  virtual RankKind kind() const = 0;

  // Whether a conflict between the machines is sure to keep these ranks from training.
  virtual bool NeedsMatchingMachines() const = 0;

  // Of the crashes that have not been judged yet, those to judge now, the likeliest cause first.
  // Nothing if a crash has come whose cause may still show, in which case the generation waits.
  virtual std::optional<std::vector<Member>> SelectCrashes(std::vector<Member> crashes) = 0;
  // False if the rank may only have followed a peer down.
  virtual bool FailedByItself(const Member& crashed) const = 0;
  virtual Verdict JudgeCrash(const Member& crashed) = 0;
  // Whether a rank's fault must end the running generation.
  virtual bool RegroupsAfterFault() const = 0;

  // Whether a rank that lives has acknowledged the fence, and how long one may take to end.
  virtual bool StoppedCommitting(const Member& member) const = 0;
  virtual absl::Duration TimeToEnd() const = 0;

  // Called once for each generation that a fault ends, with the first of its faults.
  virtual Progress Assess(const v1::Incident& fault) = 0;
  // Why no restart would help, as a sentence. Empty if one might.
  virtual std::string WhyHopeless(const Member& member) const = 0;
  // The text that completes the sentence "--max-restarts N turns them on".
  virtual std::string RestartAdvice() const = 0;

  // The rank has what it needs to train in the current generation.
  virtual bool Ready(const Member& member) const = 0;
  // Given all of the generation's ranks. Nothing until training goes on.
  virtual std::optional<Resumption> Resumed(const std::vector<Member>& members) const = 0;
  // A warning for a generation that is about to train from nothing, although steps had been taken.
  virtual std::string WarnOfFreshStart(const std::vector<Member>& members) const = 0;
  // Whether a new generation's ranks count their steps anew.
  virtual bool ForgetsSteps() const = 0;

  // The rank's work has ended, and whether that was early, because of a stop.
  virtual bool Finished(const Member& member) const = 0;
  virtual bool FinishedEarly(const Member& member) const = 0;
};

// Survivors keep their process and their state.
std::unique_ptr<Recovery> MakeResidentRecovery(const Job& job);
// Every rank is ended and started afresh.
std::unique_ptr<Recovery> MakeRestartRecovery(const Job& job, const Watch& watch);
// The same, and each takes up its snapshot.
std::unique_ptr<Recovery> MakeProtectedRecovery(const Job& job, const Watch& watch);

// A resident rank that has not acknowledged a fence. One that has not spoken to its agent yet
// cannot commit either, since it gets the fence with its first orders.
inline bool MayCommit(const Member& member) {
  return member.report->has_state() && !member.State().fenced();
}

}  // namespace rollcall::coordinator
