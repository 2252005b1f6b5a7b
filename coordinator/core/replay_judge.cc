#include "coordinator/core/replay_judge.h"

#include <absl/algorithm/container.h>
#include <absl/strings/str_join.h>

#include "common/replays.h"
#include "common/status.h"
#include "common/text.h"

namespace rollcall::coordinator {
namespace {

constexpr size_t kMostIncidents = Journal::kMaxIncidents;

// JAX and TensorFlow show no loss, so their ranks report how far each step has moved the weights.
bool ComparesUpdates(const Job& job) {
  return absl::c_any_of(job.tasks, [](const Task& task) {
    return absl::c_any_of(task.report->ranks(), [](const v1::RankReport& rank) {
      return rank.observations().compares_updates();
    });
  });
}

// "rank 1 had a loss of 0.25 at step 41, and of 0.5 when it took that step again".
std::string DescribeLosses(const Job& job, const v1::ReplayReport& findings) {
  // Nine digits tell any two single-precision numbers apart.
  return fmt::format(
      "rank {} had {} of {:.9g} at step {}, and of {:.9g} when it took that step again",
      findings.rank(), ComparesUpdates(job) ? "an update" : "a loss", findings.first_pass(),
      findings.step(), findings.replayed());
}

std::string DescribeMissedState(const Job& job, const v1::ReplayReport& findings) {
  const std::string afresh = findings.afresh().empty()
                                 ? "Nothing is known to have started afresh on that rank"
                                 : fmt::format("On that rank these started afresh: {}",
                                               absl::StrJoin(findings.afresh(), ", "));
  return fmt::format(
      "some of the program's state was not restored: {}. Two replays agree with each other, so "
      "chance is not the cause. {}.",
      DescribeLosses(job, findings), afresh);
}

}  // namespace

void ReplayJudge::OnGeneration(const std::vector<uint32_t>& incidents) {
  record_.clear_announced();
  // The incidents whose replay differed get the verdict too, whichever generation gives it.
  if (record_.doubted_generation() == 0) record_.clear_incidents();
  for (const uint32_t id : incidents) {
    if (std::cmp_less(record_.incidents_size(), kMostIncidents) &&
        !absl::c_linear_search(record_.incidents(), id)) {
      record_.add_incidents(id);
    }
  }
}

v1::ReplayReport ReplayJudge::Findings() const {
  v1::ReplayReport findings;
  for (const Task& task : job_.tasks) {
    if (!task.member) continue;
    if (!job_.InGeneration(task)) {
      findings.set_pending(true);
    } else if (task.report->has_replay()) {
      Combine(task.report->replay(), findings);
    }
  }
  return findings;
}

bool ReplayJudge::IsSecondReplay() const {
  return record_.doubted_generation() != 0 &&
         Generation{record_.doubted_generation()} < job_.run.generation();
}

ReplayJudge::Decision ReplayJudge::Advance() {
  if (!job_.kind.takes_snapshots ||
      Generation{record_.accepted_generation()} == job_.run.generation()) {
    return {};
  }
  const v1::ReplayReport findings = Findings();
  const bool differs = findings.result() == v1::Incident::REPLAY_DIFFERS;
  // A result that is not the worst may yet be overruled by a rank that has not given its own.
  if (differs || (!findings.pending() && job_.steps.latest > 0)) Announce(findings);
  if (findings.pending() || !(differs || (IsSecondReplay() && job_.steps.latest > 0))) return {};
  if (!record_.judged()) return Judge(findings);
  Accept();
  return {};
}

void ReplayJudge::NoteEndOfGeneration() {
  const v1::ReplayReport findings = Findings();
  if (findings.result() != v1::Incident::REPLAY_UNCHECKED) Announce(findings);
}

bool ReplayJudge::HoldsUpTheEnd() const {
  // A job that is stopping claims no success, and keeps its safe step.
  return !job_.run.stop() && absl::c_any_of(job_.tasks, [&](const Task& task) {
    return job_.InGeneration(task) && !job_.Suspect(task) && task.report->replay().withholds();
  });
}

void ReplayJudge::Announce(const v1::ReplayReport& findings) {
  if (IsSecondReplay() || (record_.has_announced() && findings.result() <= record_.announced()))
    return;
  switch (findings.result()) {
    case v1::Incident::REPLAY_SAME:
      return Say(findings.result(),
                 fmt::format("The steps that were taken again gave the same {}, bit for bit.",
                             ComparesUpdates(job_) ? "updates" : "losses"));
    case v1::Incident::REPLAY_CLOSE:
      return Say(findings.result(),
                 fmt::format("The replay began within a thousandth of the first pass, and is not "
                             "the same bit for bit: {}.",
                             DescribeLosses(job_, findings)));
    case v1::Incident::REPLAY_DIFFERS:
      return Say(findings.result(), fmt::format("The replay differs from the first pass: {}.",
                                                DescribeLosses(job_, findings)));
    default:
      if (record_.incidents().empty()) return;
      Say(v1::Incident::REPLAY_UNCHECKED,
          fmt::format("The replay was not checked, because {}.", WhyUnchecked()));
  }
}

const v1::SnapshotPlan& ReplayJudge::Plan() const {
  const auto member = absl::c_find_if(job_.tasks, std::mem_fn(&Task::member));
  return member == job_.tasks.end() ? v1::SnapshotPlan::default_instance()
                                    : member->assignment.snapshots();
}

std::string ReplayJudge::WhyUnchecked() const {
  if (!Plan().has_restore()) return "training began again from nothing";
  if (Plan().restore().world_size() != job_.run.world_size())
    return "the number of ranks has changed";
  if (Plan().first_changed_step() == 1) return "the program or a batch was changed on purpose";
  return "no step with a known loss was taken again";
}

ReplayJudge::Decision ReplayJudge::Judge(const v1::ReplayReport& findings) {
  const bool differs = findings.result() == v1::Incident::REPLAY_DIFFERS;
  const std::string losses = differs ? ": " + DescribeLosses(job_, findings) : "";
  // A loss can come after its agent has stopped waiting, and a later step may be safe by then.
  const std::optional<v1::Snapshot>& safe = job_.snapshots.safe;
  const bool too_late = safe && safe->id().step() > Plan().restore().id().step();
  if (findings.replays() == v1::ReplayReport::AGREE) {
    const std::string missed = DescribeMissedState(job_, findings);
    if (!job_.options.allow_inexact) {
      Say(v1::Incident::REPLAY_DIFFERS, "The job was ended, because " + missed);
      return {Decision::Kind::kEndJob,
              missed + " To go on with a result that is not exact, give --allow-inexact."};
    }
    record_.set_inexact(true);
    Accept("The job goes on with --allow-inexact, although " + missed);
  } else if (findings.replays() == v1::ReplayReport::DISAGREE) {
    Accept(fmt::format(
        "The program does not repeat itself{}. Two replays differ from each other too, as with "
        "random data or kernels that are not deterministic, so the job goes on.",
        losses));
  } else if (IsSecondReplay()) {
    Accept(fmt::format(
        "A replay differed from the first pass{}. A second replay could not be compared with it, "
        "so the cause is unknown, and the job goes on.",
        losses));
  } else if (too_late || !CanShowMissedState(findings.first_pass())) {
    Accept();
  } else if (!job_.run.stop()) {
    record_.set_doubted_generation(Number(job_.run.generation()));
    journal_.Note(v1::Event::INFO, "regroup",
                  "regrouping: to restore the same snapshot once more, and see whether two "
                  "replays agree");
    return {Decision::Kind::kRestoreAgain};
  }
  return {};
}

void ReplayJudge::Accept(const std::string& verdict) {
  record_.set_accepted_generation(Number(job_.run.generation()));
  if (verdict.empty()) return;
  record_.set_judged(true);
  record_.clear_doubted_generation();
  Say(v1::Incident::REPLAY_DIFFERS, verdict);
}

void ReplayJudge::Say(v1::Incident::Replay result, const std::string& summary) {
  record_.set_announced(result);
  const std::string text = PlainText(summary);
  for (const uint32_t id : record_.incidents()) {
    journal_.Update(id, [&](v1::Incident& incident) {
      incident.set_replay(result);
      incident.set_replay_summary(text);
    });
  }
  journal_.Note(result == v1::Incident::REPLAY_DIFFERS ? v1::Event::WARNING : v1::Event::INFO,
                "replay", "replay check: " + text);
}

}  // namespace rollcall::coordinator
