// Carries one run from stage to stage. It owns the Job and the parts that change it, and hands each
// event to the parts that it concerns. Only Scan looks at the whole job.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "common/random.h"
#include "coordinator/core/admission.h"
#include "coordinator/core/adoption.h"
#include "coordinator/core/bad_steps.h"
#include "coordinator/core/directives.h"
#include "coordinator/core/drains.h"
#include "coordinator/core/drill.h"
#include "coordinator/core/ending.h"
#include "coordinator/core/host_health.h"
#include "coordinator/core/membership.h"
#include "coordinator/core/pacer.h"
#include "coordinator/core/replay_judge.h"
#include "coordinator/core/requested_restart.h"
#include "coordinator/core/restart_policy.h"
#include "coordinator/core/seeds.h"
#include "coordinator/core/waiting.h"

namespace rollcall::coordinator {

class Supervisor {
 public:
  Supervisor(Options options, std::optional<v1::SavedRun> saved, uint64_t seed, Time start);

  void SetTime(Time now);
  void NoteEtcdOutage(absl::Duration lease) { job_.etcd_outage = {job_.now, lease}; }

  // Makes the agent its task's holder on this connection, or says why not.
  std::variant<const Task*, v1::Refusal> Admit(ConnectionId from, const v1::Hello& hello);
  // Anything from a holder. Requests for keys and rosters are left to the caller.
  void OnMessage(const Task& task, const v1::AgentMessage& message);
  void OnDisconnected(const Task& task);

  // Set if the run was adopted by mistake, and another launch must be served instead: its id, or
  // zero for a new run. This object has then ended its own run, and is of no more use.
  std::optional<RunId> YieldToLaterLaunch();
  // Takes every decision that is due, and adds the directives that follow from them.
  void Scan(Messages& messages);
  // Nothing until it is time for the process to exit.
  std::optional<int> ExitStatus();
  v1::RunRecord Record() const { return adoption_.Record(); }

  const Job& job() const { return job_; }
  const LostTime& lost_time() const { return lost_time_; }
  Journal& journal() { return journal_; }
  Pacer& pacer() { return pacer_; }
  Watch& watch() { return watch_; }
  Drains& drains() { return drains_; }
  RequestedRestart& restart() { return restart_; }
  Ending& ending() { return ending_; }

 private:
  void NoteReturn(const Task& task);
  void OnReport(const Task& task, const v1::Report& report);
  void Choose(std::unique_ptr<Recovery> recovery);

  // One for each stage.
  void Gather();
  void Supervise();
  void AwaitFence();
  void Save();

  void Regroup();
  void FormGeneration(const std::vector<const Task*>& group);
  // False while a restarted coordinator cannot tell yet who is missing.
  bool KnowsTheGroup() const;
  // Says whether the job may start.
  bool PassPreflight(const std::vector<const Task*>& group);
  // `awaited` is a task whose checkpoint folder has not been read, or null.
  void GiveUpGathering(const Task* awaited);

  // These are in supervise_generation.cc.
  void NoteRecovery(const std::vector<Member>& members);
  // Both say whether the generation may go on.
  bool JudgeBadSteps(const std::vector<Member>& members);
  bool JudgeReplay();
  void PassBarrier(const std::vector<Member>& members);
  std::optional<Verdict> Inspect(const std::vector<Member>& members);
  bool EndIfRefused(const std::vector<Member>& members);
  void EndIfFinished(const std::vector<Member>& members);
  void RegroupIfWanted(const std::vector<Member>& members);
  // Records the fault, and kills or evicts whom the verdict names.
  void ActOn(const Verdict& verdict);
  RestartPolicy::Decision DecideOnRestart();

  SeededRandom random_;
  // Differs from one coordinator to the next, and leaves `random_` as it is.
  const uint64_t save_seed_ = SeededRandom(random_).Next() >> 1;
  Seeds seeds_;
  Job job_;
  Journal journal_;
  LostTime lost_time_;
  Pacer pacer_{job_};
  Watch watch_{job_};
  Warnings warnings_{watch_.board(), journal_};
  Faults faults_{job_, warnings_, journal_};
  Fence fence_{job_, job_.run, job_.tasks};
  Admission admission_{job_, job_.tasks, journal_};
  Launches launches_;
  Adoption adoption_;
  Membership membership_{job_, fence_, job_.run, job_.tasks, journal_};
  Drains drains_{job_, job_.tasks, journal_};
  WaitLog wait_log_{job_, journal_};
  Exclusion exclusion_{job_, fence_, job_.tasks, journal_};
  Spares spares_{job_, exclusion_, journal_};
  RestartPolicy restart_policy_{job_, exclusion_, spares_};
  HostHealth host_health_{job_, journal_};
  SafeStep safe_step_{job_, job_.snapshots, journal_};
  SnapshotSaves snapshot_saves_{job_, safe_step_, journal_, save_seed_};
  ReplayJudge replay_judge_{job_, job_.replay, journal_};
  BadSteps bad_steps_{job_, job_.bad_steps, exclusion_, journal_};
  RequestedRestart restart_{job_, job_.restart, safe_step_, watch_, journal_};
  Drill drill_{job_, job_.restart, safe_step_};
  LastSave last_save_{job_, fence_, snapshot_saves_, journal_};
  Ending ending_{job_, job_.run, last_save_, journal_, lost_time_};
  Directives directives_{job_, fence_, last_save_, safe_step_, snapshot_saves_, watch_.stacks()};
  std::unique_ptr<Recovery> recovery_;

  // The last generation in which a rank reported a fault.
  GenerationId faulted_generation_{};
  Generation warned_of_fresh_start_{};
  // The newest generation was formed after a stop.
  bool formed_to_stop_ = false;
  // The back-off after a fault.
  Instant regroup_not_before_;
  // As it was when the last generation ended.
  absl::Duration step_time_;
};

}  // namespace rollcall::coordinator
