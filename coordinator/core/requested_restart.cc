#include "coordinator/core/requested_restart.h"

#include <absl/algorithm/container.h>

#include <csignal>

#include "common/status.h"
#include "common/text.h"

namespace rollcall::coordinator {
namespace {

using Status = v1::RestartStatus;

// For ranks that are in an evaluation or a save, and will come to their next step by themselves.
constexpr absl::Duration kWaitForSlowWork = absl::Minutes(10);

bool WasKilledFromOutside(const Member& member) {
  const v1::RankExit& exit = member.report->exit();
  return exit.signal() == SIGKILL && !exit.asked() && !exit.out_of_memory();
}

}  // namespace

bool RequestedRestart::IsIn(Status::State state) const {
  return record_.has_status() && !record_.status().drill() && record_.status().state() == state;
}

void RequestedRestart::Enter(Status::State state, v1::Event::Level level,
                             const std::string& summary) {
  record_.mutable_status()->set_state(state);
  record_.mutable_status()->set_summary(PlainText(summary));
  journal_.Note(level, "restart", "rollcall restart: " + summary);
}

absl::StatusOr<std::string> RequestedRestart::Ask(uint64_t id, bool drill) {
  const Status& last = record_.status();
  if (id != 0 && id == last.id()) return last.summary();
  const auto refuse = [](const char* why) { return absl::FailedPreconditionError(why); };
  if (job_.run.stop() || job_.run.conclusion()) return refuse("the job is ending");
  if (!job_.kind.takes_snapshots) {
    return refuse(
        "the job is not protected, or has not reached its loop yet, so a restart would lose its "
        "progress. Launch it with --protect, or use rollcall.protect() in its loop");
  }
  if (drill && (!job_.snapshots.safe || watch_.unprotected()))
    return refuse("no recent step is safe, so a drill would cost the job its progress");
  // New code that hangs in its start-up can be replaced too.
  const bool is_busy =
      record_.has_status() && (last.state() == Status::RESTART_PREPARING ||
                               (last.state() == Status::RESTART_STARTING && last.drill()));
  if (drill && record_.unproven()) return refuse("the new code has not taken a step yet");
  if (is_busy) return refuse("another restart or drill is under way; 'rollcall status' shows it");
  const char* first = drill          ? "A rank will be killed in a few steps."
                      : is_waiting() ? "The job goes on from the state that it has kept."
                                     : "The ranks are taking a snapshot.";
  record_.clear_status();
  record_.mutable_status()->set_id(id);
  record_.mutable_status()->set_drill(drill);
  record_.set_since(journal_.time());
  Enter(Status::RESTART_PREPARING, v1::Event::INFO, first);
  return record_.status().summary();
}

bool RequestedRestart::IsReady() {
  const bool in_vain = watch_.losing_time() || watch_.any_silent() || watch_.unprotected();
  if (!safe_step_.HoldUpTo(in_vain ? job_.options.stop_timeout / 2 : kWaitForSlowWork))
    return false;
  if (job_.snapshots.safe || job_.steps.latest == 0) {
    record_.set_since(journal_.time());
    return true;
  }
  safe_step_.StopHolding();
  Enter(Status::RESTART_ABANDONED, v1::Event::WARNING,
        "No step has become safe, so the ranks were left as they are.");
  return false;
}

void RequestedRestart::BeginVersionIfAsked() {
  if (!is_preparing()) return;
  record_.mutable_version()->set_first_generation(Number(Next(job_.run.generation())));
  record_.mutable_version()->set_since(journal_.time());
  record_.set_unproven(true);
  Enter(Status::RESTART_STARTING, v1::Event::INFO,
        "The ranks are starting with the program as it is now.");
}

void RequestedRestart::Plan(std::vector<v1::SnapshotPlan>& plans) const {
  for (v1::SnapshotPlan& plan : plans) {
    if (plan.restore().id().generation() < record_.version().first_generation())
      plan.set_first_changed_step(1);
  }
}

std::optional<Verdict> RequestedRestart::FollowNewVersion(const std::vector<Member>& members) {
  if (!is_on_trial() || members.size() < job_.run.world_size()) return std::nullopt;
  const auto began = [](const Member& member) { return member.Observed().loop_began(); };
  const auto stepped = [](const Member& member) { return member.Observed().has_start_up(); };
  const bool all_done = absl::c_all_of(members, std::mem_fn(&Member::Done));
  if (!absl::c_all_of(members, began)) {
    if (!all_done) return std::nullopt;
    return Verdict(v1::Incident::RANK_EXITED,
                   "The ranks have ended without coming to a protected loop.");
  }
  if (!all_done && !absl::c_all_of(members, stepped)) return std::nullopt;
  record_.set_unproven(false);
  if (!IsIn(Status::RESTART_STARTING)) return std::nullopt;
  const uint64_t first = members.front().Observed().first_step();
  const uint64_t lost = job_.steps.before_regroup - std::min(job_.steps.before_regroup, first);
  Enter(Status::RESTART_DONE, v1::Event::INFO,
        fmt::format("The new code went on from step {} after {}, with {} lost.", first,
                    Describe(absl::Seconds(journal_.time() - record_.since())),
                    lost == 0 ? "no step" : Count(lost, "step")));
  return std::nullopt;
}

bool RequestedRestart::TakeBlame(const v1::Incident& fault, const std::vector<Member>& members) {
  if (!is_on_trial() || fault.kind() == v1::Incident::TASK_LOST ||
      absl::c_any_of(members, WasKilledFromOutside)) {
    return false;
  }
  // The next version has been asked for already.
  if (is_preparing()) return true;
  failure_ = fault.summary();
  record_.set_since(journal_.time());
  const std::optional<v1::Snapshot>& safe = job_.snapshots.safe;
  Enter(Status::RESTART_WAITING, v1::Event::ERROR,
        fmt::format("The new code failed before its first step. {} The job keeps {}, and waits {} "
                    "(--restart-wait) for another 'rollcall restart'.",
                    failure_, safe ? fmt::format("step {}", safe->id().step()) : "its state",
                    Describe(job_.options.restart_wait)));
  return true;
}

std::string RequestedRestart::WhyGiveUp() const {
  if (absl::Seconds(journal_.time() - record_.since()) <= job_.options.restart_wait) return "";
  return fmt::format(
      "its new code failed before its first step, and no further 'rollcall restart' came within {} "
      "(--restart-wait).{}{}",
      Describe(job_.options.restart_wait), failure_.empty() ? "" : " ", failure_);
}

}  // namespace rollcall::coordinator
