#include <absl/algorithm/container.h>

#include "common/status.h"
#include "common/text.h"
#include "coordinator/core/recovery.h"

namespace rollcall::coordinator {
namespace {

// Protected ranks end, and are judged, as restarted ones are. What differs is how they go on.
class ProtectedRecovery : public Recovery {
 public:
  ProtectedRecovery(const Job& job, const Watch& watch)
      : job_(job), restart_(MakeRestartRecovery(job, watch)) {}

  RankKind kind() const override { return {.default_max_restarts = 10, .takes_snapshots = true}; }

  bool NeedsMatchingMachines() const override { return false; }
  std::optional<std::vector<Member>> SelectCrashes(std::vector<Member> crashes) override {
    return restart_->SelectCrashes(std::move(crashes));
  }
  bool FailedByItself(const Member& crashed) const override {
    return restart_->FailedByItself(crashed);
  }
  Verdict JudgeCrash(const Member& crashed) override { return restart_->JudgeCrash(crashed); }
  bool RegroupsAfterFault() const override { return !job_.run.stop(); }
  bool StoppedCommitting(const Member& /*member*/) const override { return false; }
  absl::Duration TimeToEnd() const override { return restart_->TimeToEnd(); }
  bool Finished(const Member& member) const override { return restart_->Finished(member); }
  bool FinishedEarly(const Member& member) const override {
    return restart_->FinishedEarly(member);
  }

  Progress Assess(const v1::Incident& /*fault*/) override {
    // After a fall back to a checkpoint, steps that had been taken before are progress again.
    if (job_.snapshots.lost_step) furthest_step_ = 0;
    const uint64_t before = furthest_step_;
    furthest_step_ = std::max(before, job_.steps.latest);
    return furthest_step_ > before ? Progress::kMade : Progress::kNone;
  }

  std::string WhyHopeless(const Member& /*member*/) const override { return ""; }
  std::string RestartAdvice() const override { return "."; }

  // Regrouping before the restore is in place would only begin it again.
  bool Ready(const Member& member) const override {
    return !member.task->assignment.snapshots().has_restore() ||
           member.task->report->snapshots().restored();
  }

  std::optional<Resumption> Resumed(const std::vector<Member>& members) const override {
    const auto stepped = absl::c_find_if(
        members, [](const Member& member) { return member.report->progress().step() > 0; });
    if (stepped == members.end()) return std::nullopt;
    const v1::SnapshotPlan& plan = stepped->task->assignment.snapshots();
    const uint64_t first = stepped->Observed().first_step();
    const uint64_t lost = job_.steps.before_regroup - std::min(job_.steps.before_regroup, first);
    const std::string source = !plan.has_restore()            ? ""
                               : plan.restore_is_checkpoint() ? "the checkpoint of "
                                                              : "the snapshot of ";
    const std::string how =
        job_.snapshots.lost_step
            ? fmt::format("A part of the snapshot of step {} was gone, so training went back to",
                          *job_.snapshots.lost_step)
        : plan.has_restore() ? "Training went on from"
                             : "No step was safe yet, so training began again from";
    return Resumption{.step = job_.steps.latest,
                      .steps_lost = lost,
                      .action = fmt::format("{} {}step {}, with {} lost", how, source, first,
                                            lost == 0 ? "no step" : Count(lost, "step")),
                      .start_up = stepped->Observed().start_up()};
  }

  // None is needed: SafeStep logs a fall back when it plans the generation.
  std::string WarnOfFreshStart(const std::vector<Member>& /*members*/) const override { return ""; }
  bool ForgetsSteps() const override { return true; }

 private:
  const Job& job_;
  const std::unique_ptr<Recovery> restart_;
  // As it was at the last fault.
  uint64_t furthest_step_ = 0;
};

}  // namespace

std::unique_ptr<Recovery> MakeProtectedRecovery(const Job& job, const Watch& watch) {
  return std::make_unique<ProtectedRecovery>(job, watch);
}

}  // namespace rollcall::coordinator
