#include "coordinator/diagnosis/training_watch.h"

#include <absl/algorithm/container.h>

#include "common/status.h"
#include "coordinator/diagnosis/bad_step_verdicts.h"
#include "coordinator/diagnosis/health_verdicts.h"

namespace rollcall::coordinator {
namespace {

// How long the first rank whose loss is not finite waits for word of the others'.
constexpr int kHeartbeatsToCompareLosses = 6;

uint64_t NotFiniteSince(const Member& member) { return member.Observed().not_finite_since(); }

}  // namespace

void TrainingWatch::Inspect(const std::vector<Member>& members) {
  InspectSaves(members);
  if (job_.kind.resident) return;
  if (absl::c_any_of(members, HasBadStep)) {
    InspectIgnoredBadStep(members);
  } else {
    InspectLoss(members);
  }
  InspectGroup(members);
  InspectProtection(members);
}

void TrainingWatch::Reset() {
  for (const Topic topic : {Topic::kSpeed, Topic::kLoss, Topic::kBadStep, Topic::kAlone})
    board_.Clear(topic, "its generation ended");
  slow_rank_.reset();
  not_finite_since_.reset();
  bad_step_since_.reset();
}

void TrainingWatch::InspectSpeed(const std::vector<Member>& witnesses, Instant last_progress,
                                 absl::Duration patience) {
  const auto compute = [](const Member& member) {
    return member.report->progress().compute_seconds();
  };
  if (witnesses.size() < 2) return;
  std::vector<double> times(witnesses.size());
  std::transform(witnesses.begin(), witnesses.end(), times.begin(), compute);
  const Member& slowest = witnesses[std::max_element(times.begin(), times.end()) - times.begin()];
  const auto middle = times.begin() + static_cast<ptrdiff_t>((times.size() - 1) / 2);
  std::nth_element(times.begin(), middle, times.end());
  const double median = *middle;

  // The gap between the two factors keeps a borderline rank from opening warning after warning.
  const double factor = board_.Find(Topic::kSpeed) != nullptr ? 1.3 : 2;
  const bool slow = median > 0 && compute(slowest) > std::max(factor * median, median + 0.005);
  if (!slow) {
    slow_rank_.reset();
    board_.Clear(Topic::kSpeed, "the rank keeps pace again");
  } else if (slow_rank_ != slowest.rank()) {
    slow_rank_ = slowest.rank();
    slow_since_ = job_.now;
  } else if (last_progress - slow_since_ > patience) {
    board_.Warn(Topic::kSpeed, JudgeSlow(slowest, median).incident);
  }
}

void TrainingWatch::InspectSaves(const std::vector<Member>& members) {
  for (const Member& member : members) {
    const v1::SnapshotReport& agent = member.task->report->snapshots();
    // Another task may have saved that step since, or a later one.
    const std::string& error = agent.unsaved_step() > job_.steps.saved
                                   ? agent.save_error()
                                   : member.report->state().save_error();
    if (!error.empty()) {
      if (board_.Find(Topic::kSaves) == nullptr)
        board_.Warn(Topic::kSaves, JudgeFailedSave(member, error, job_.steps.saved).incident);
      return;
    }
  }
  board_.Clear(Topic::kSaves, "no rank reports trouble with checkpoints any more");
}

void TrainingWatch::InspectProtection(const std::vector<Member>& members) {
  const uint64_t safe = job_.snapshots.safe ? job_.snapshots.safe->id().step() : 0;
  if (const std::optional<Verdict> verdict = JudgeProtection(job_, members)) {
    board_.Warn(Topic::kProtection, verdict->incident);
    safe_when_unprotected_ = safe;
  } else if (safe != safe_when_unprotected_ && members.size() == job_.run.world_size()) {
    board_.Clear(Topic::kProtection, fmt::format("step {} is safe", safe));
  }
}

void TrainingWatch::InspectLoss(const std::vector<Member>& members) {
  if (absl::c_none_of(members, NotFiniteSince)) {
    not_finite_since_.reset();
    return board_.Clear(Topic::kLoss, "the loss is finite again");
  }
  if (board_.Find(Topic::kLoss) != nullptr) return;
  if (!not_finite_since_) not_finite_since_ = job_.now;
  const bool all_heard = absl::c_all_of(members, [](const Member& member) {
    return NotFiniteSince(member) > 0 || member.report->has_exit();
  });
  if (all_heard ||
      job_.now - *not_finite_since_ > kHeartbeatsToCompareLosses * job_.heartbeat_interval) {
    board_.Warn(Topic::kLoss, JudgeLossNotFinite(members).incident);
  }
}

void TrainingWatch::InspectIgnoredBadStep(const std::vector<Member>& members) {
  if (job_.options.on_bad_step != OnBadStep::kIgnore || board_.Find(Topic::kBadStep) != nullptr)
    return;
  if (!bad_step_since_) bad_step_since_ = job_.now;
  if (!HeardEnoughOfBadStep(members, job_.now - *bad_step_since_)) return;
  v1::Incident warning = JudgeBadStep(members).incident;
  warning.set_summary(warning.summary() + " The job trained on, as --on-bad-step ignore asks.");
  board_.Warn(Topic::kBadStep, std::move(warning));
}

void TrainingWatch::InspectGroup(const std::vector<Member>& members) {
  const auto alone = [](const Member& member) { return member.Observed().alone(); };
  if (members.size() > 1 && absl::c_all_of(members, alone)) {
    board_.Warn(Topic::kAlone, JudgeAlone(members).incident);
  } else {
    board_.Clear(Topic::kAlone, "the ranks have formed a group");
  }
}

}  // namespace rollcall::coordinator
