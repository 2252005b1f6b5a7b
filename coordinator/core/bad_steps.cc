#include "coordinator/core/bad_steps.h"

#include <absl/algorithm/container.h>

#include "common/status.h"
#include "common/text.h"
#include "coordinator/diagnosis/bad_step_verdicts.h"

namespace rollcall::coordinator {
namespace {

// A skip is forgotten only if the job has made so many later ones.
constexpr int kMostSkipsKept = 100;

void Append(v1::Incident& incident, const std::string& sentence) {
  incident.set_summary(incident.summary() + " " + sentence);
}

BadSteps::Decision Fail(Verdict verdict, const std::string& why, const std::string& remedy) {
  Append(verdict.incident, why);
  verdict.incident.set_remedy(remedy);
  return {std::move(verdict), true};
}

}  // namespace

std::optional<BadSteps::Decision> BadSteps::Advance(const std::vector<Member>& members) {
  if (job_.options.on_bad_step == OnBadStep::kIgnore) return std::nullopt;
  const auto passed = [](const Member& member) { return member.Observed().passed_suspect(); };
  if (absl::c_none_of(members, HasBadStep)) {
    reported_since_.reset();
    // Whether it counts against a host depends on the replay check, which may come a little later.
    if (replays() && members.size() == job_.run.world_size() && absl::c_all_of(members, passed) &&
        job_.replay.has_announced()) {
      NoteSuspectPassed();
    }
    return std::nullopt;
  }
  if (!reported_since_) reported_since_ = job_.now;
  if (!HeardEnoughOfBadStep(members, job_.now - *reported_since_)) return std::nullopt;
  reported_since_.reset();

  const uint64_t step = FirstBadStep(members);
  if (replays() && step > record_.suspect()) NoteSuspectPassed();
  Verdict verdict = JudgeBadStep(members);
  verdict.incident.set_planned(true);
  verdict.incident.set_id(replays() ? record_.fault().id() : 0);
  // The first pass checks only a sample of the weights, and may have found the step late.
  if (step != record_.suspect()) return GoBack(std::move(verdict), step);
  if (job_.options.on_bad_step == OnBadStep::kSkip) return Skip(std::move(verdict), members);
  return Fail(std::move(verdict),
              "It was bad again when it was taken again, so the cause is the data or the code.",
              "Check that step's data, the model and the learning rate. To leave out such a batch "
              "and go on, give --on-bad-step skip.");
}

bool BadSteps::CountWithinLimit(uint64_t step) {
  auto& recent = *record_.mutable_recent();
  recent.erase(std::remove_if(recent.begin(), recent.end(),
                              [&](uint64_t earlier) { return earlier + kWindow <= step; }),
               recent.end());
  recent.Add(step);
  return recent.size() <= kMost;
}

BadSteps::Decision BadSteps::GoBack(Verdict verdict, uint64_t step) {
  if (!CountWithinLimit(step)) {
    return Fail(
        std::move(verdict),
        fmt::format("That is more than the limit of {} bad steps within {} steps.", kMost, kWindow),
        "Check the learning rate, the data and the hosts that the incidents name.");
  }
  verdict.incident.set_remedy(
      "The job goes back to its safe step, to see whether the step is bad again.");
  record_.set_suspect(step);
  *record_.mutable_fault() = verdict.incident;
  return {std::move(verdict)};
}

v1::SkippedStep* BadSteps::SkipOfSuspect() {
  const auto found = absl::c_find_if(*record_.mutable_skips(), [&](const v1::SkippedStep& skip) {
    return skip.step() == record_.suspect();
  });
  return found == record_.mutable_skips()->end() ? nullptr : &*found;
}

BadSteps::Decision BadSteps::Skip(Verdict verdict, const std::vector<Member>& members) {
  v1::SkippedStep* skip = SkipOfSuspect();
  if (skip != nullptr && skip->discards_update()) {
    return Fail(std::move(verdict), "It was bad even when it was skipped.",
                "The optimizer's step is not what spoils the weights. Check the lines that change "
                "them in other ways.");
  }
  if (skip == nullptr) {
    if (record_.skips_size() == kMostSkipsKept) record_.mutable_skips()->DeleteSubrange(0, 1);
    skip = record_.add_skips();
    skip->set_step(record_.suspect());
    for (const Member& member : members)
      skip->set_batches(std::max(skip->batches(), member.Observed().bad_step().batches()));
    skip->set_discards_update(skip->batches() == 0);
  } else {
    // The next batch is bad too, or the program had fetched the bad one a step earlier.
    skip->set_discards_update(true);
    verdict.incident.set_id(0);
  }
  record_.set_skip_count(record_.skip_count() + 1);
  Append(verdict.incident,
         "It was bad again when it was taken again, so every rank leaves out that batch.");
  verdict.incident.set_remedy(fmt::format(
      "--on-bad-step skip does so for up to {} bad steps within {} steps.", kMost, kWindow));
  *record_.mutable_fault() = verdict.incident;
  return {std::move(verdict)};
}

void BadSteps::NoteSuspectPassed() {
  const bool was_skipped = SkipOfSuspect() != nullptr;
  const uint64_t step = record_.suspect();
  const v1::Incident fault = std::exchange(*record_.mutable_fault(), {});
  record_.clear_suspect();
  if (was_skipped) return;
  const bool counts = !fault.culprits().empty() && job_.replay.has_announced() &&
                      job_.replay.announced() == v1::Incident::REPLAY_SAME;
  const std::string finding = fmt::format(
      "Step {} was good when it was taken again.{}", step,
      counts ? " The replay was the same up to there, so the fault counts against the host of " +
                   fault.culprits(0) + "."
             : "");
  journal_.Update(fault.id(), [&](v1::Incident& incident) { Append(incident, finding); });
  journal_.Note(v1::Event::INFO, "bad-step", fmt::format("incident {}: {}", fault.id(), finding));
  if (counts && !exclusion_.IsProgramsFault(fault))
    exclusion_.Consider({.fault = fault, .made_progress = true});
}

void BadSteps::Plan(const std::vector<const Task*>& group, std::vector<v1::SnapshotPlan>& plans) {
  reported_since_.reset();
  if (plans.empty()) return;
  const uint64_t restored = plans.front().restore().id().step();
  // A new version of the program is not answerable for what the last one did.
  const bool is_new_version =
      Generation{job_.restart.version().first_generation()} > job_.run.generation();
  if (record_.suspect() <= restored || is_new_version) record_.clear_suspect();

  v1::BadStepOrders orders;
  orders.set_ignore(job_.options.on_bad_step == OnBadStep::kIgnore);
  orders.set_suspect(record_.suspect());
  orders.set_stops(replays() && job_.options.on_bad_step == OnBadStep::kStop);
  uint64_t first_changed = replays() ? record_.suspect() : UINT64_MAX;
  for (const v1::SkippedStep& skip : record_.skips()) {
    if (skip.step() <= restored) continue;
    *orders.add_skips() = skip;
    first_changed = std::min(first_changed, skip.step());
  }
  if (orders.ByteSizeLong() == 0) return;
  const auto& culprits = record_.fault().culprits();
  for (size_t i = 0; i < plans.size(); ++i) {
    *plans[i].mutable_bad_steps() = orders;
    if (first_changed == UINT64_MAX) continue;
    // The other tasks had computed their loss of that step before the fault reached them.
    const bool was_sound = orders.skips().empty() && !culprits.empty() &&
                           !absl::c_linear_search(culprits, group[i]->name);
    plans[i].set_first_changed_step(first_changed + (was_sound ? 1 : 0));
  }
}

std::string DescribeSkips(const Job& job) {
  const v1::BadStepRecord& record = job.bad_steps;
  if (record.skips().empty()) return "";
  return fmt::format(" It left out {} (--on-bad-step skip), the last at step {}.",
                     Count(record.skip_count(), "bad step"), record.skips().rbegin()->step());
}

}  // namespace rollcall::coordinator
