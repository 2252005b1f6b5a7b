// How a restarted coordinator takes up a run that is under way, from its record if there is one and
// from what the agents say.
#pragma once

#include <optional>

#include "coordinator/core/faults.h"
#include "coordinator/core/fence.h"

namespace rollcall::coordinator {

class Adoption {
 public:
  // What an adoption fills in.
  struct Parts {
    Run& run;
    Tasks& tasks;
    Steps& steps;
    v1::ReplayRecord& replay;
    v1::HangRecord& hangs;
    v1::BadStepRecord& bad_steps;
    v1::RestartRecord& restart;
    Fence& fence;
    Faults& faults;
    Journal& journal;
  };

  // `saved` is the newest run in the history. It counts only if an agent says that it belongs to
  // that run, so a new launch is a new run.
  Adoption(const Job& job, Parts parts, std::optional<v1::SavedRun> saved)
      : job_(job), parts_(parts), saved_(std::move(saved)) {}

  // Takes up the run of the agent that has this assignment.
  void AdoptRun(const v1::Assignment& assignment);
  // Takes up the recorded run, only to end as it did.
  void AdoptOutcome();
  // Learns from an agent of the adopted run which generation is the newest, and whether it lives.
  void ConsiderGeneration(const v1::Hello& hello);
  // The task has a new holder.
  void OnSeated(const Task& task);

  // Every task of the adopted generation is back in it.
  bool Whole() const { return job_.run.HasGeneration() && tasks_back_ == task_count_; }
  // The task's old agent may still be training, although no generation has been taken up yet. That
  // is so when only spares have come back.
  bool MayBeInUnseenGeneration(const Task& task) const;
  // False while too few agents are back to say what the group is.
  bool MayRegroup() const;

  // What a later coordinator needs in order to take up the run, apart from its steps.
  v1::RunRecord Record() const;

 private:
  void RestoreRecord(const v1::SavedRun& saved);
  void TakeUpGeneration(const v1::Assignment& assignment);

  const Job& job_;
  Parts parts_;
  std::optional<v1::SavedRun> saved_;
  bool has_record_ = false;
  // The record says that this generation has ended.
  Generation ended_through_{};
  // The record says that no rank was told to abort this generation.
  GenerationId vouched_for_{};
  // The record's generation, and the tasks that it says are no members of that.
  GenerationId recorded_{};
  PerTask<char> outside_{job_.tasks};
  // The adopted generation's tasks, and how many of them have come back to it.
  uint32_t task_count_ = 0;
  uint32_t tasks_back_ = 0;
};

}  // namespace rollcall::coordinator
