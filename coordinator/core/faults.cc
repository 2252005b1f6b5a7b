#include "coordinator/core/faults.h"

#include <absl/algorithm/container.h>

#include "common/status.h"
#include "common/text.h"
#include "coordinator/core/drill.h"
#include "coordinator/diagnosis/exit_verdicts.h"
#include "coordinator/record/cost.h"

namespace rollcall::coordinator {
namespace {

constexpr size_t kMostOpenFaults = 500;
// Further ranks that end alike in one fault are not listed, or not described.
constexpr int kMostCulpritRanks = 8192;
constexpr int kMostExitsDescribed = 3;

void AddCulprit(v1::Incident& fault, const Member& crashed) {
  fault.set_bystanders(std::max(fault.bystanders(), 1U) - 1);
  if (fault.culprit_ranks_size() >= kMostCulpritRanks) return;
  if (fault.culprit_ranks_size() <= kMostExitsDescribed) {
    fault.set_summary(fault.summary() + " " +
                      (fault.culprit_ranks_size() < kMostExitsDescribed
                           ? PlainText(JudgeExit(crashed).incident.summary())
                           : "More ranks ended in the same way."));
  }
  fault.add_culprit_ranks(Number(crashed.rank()));
  if (!absl::c_linear_search(fault.culprits(), crashed.task->name))
    fault.add_culprits(crashed.task->name);
}

size_t LocalRankOf(const Member& member) {
  const auto& ranks = member.task->report->ranks();
  return std::find(ranks.pointer_begin(), ranks.pointer_end(), member.report) -
         ranks.pointer_begin();
}

}  // namespace

uint32_t Faults::Add(const Verdict& verdict) {
  v1::Incident fault = verdict.incident;
  Stamp(job_, fault);
  MarkIfDrill(job_, fault);
  uint32_t culprits = fault.culprit_ranks_size();
  for (const Task* task : verdict.evict) culprits += task->rank_count;
  fault.set_bystanders(job_.run.world_size() - std::min(culprits, job_.run.world_size()));
  fault.set_interrupted(true);
  fault.set_summary(PlainText(fault.summary()));
  const uint32_t earlier = fault.id();
  std::erase_if(open_, [&](const v1::Incident& each) { return each.id() == earlier; });
  fault.set_id(journal_.Open(fault, earlier != 0 ? earlier : warnings_.TakeOver(fault)));
  open_.push_back(std::move(fault));
  if (open_.size() > kMostOpenFaults) open_.pop_front();
  return open_.back().id();
}

bool Faults::AddCrashes(Recovery& recovery) {
  std::vector<Member> crashes;
  for (const Task& task : job_.tasks) {
    std::vector<Launch>& judged = judged_[task];
    judged.resize(task.report->ranks_size());
    for (size_t i = 0; i < judged.size(); ++i) {
      const Member member{&task, &task.report->ranks(static_cast<int>(i))};
      if (!member.Crashed() || member.report->exit().asked() || judged[i] >= member.launch())
        continue;
      // A process that is left on a spare from its time as a member holds nobody up.
      if (job_.IsSpare(task)) {
        judged[i] = member.launch();
      } else {
        crashes.push_back(member);
      }
    }
  }
  const std::optional<std::vector<Member>> due = recovery.SelectCrashes(std::move(crashes));
  if (!due) return false;
  for (const Member& crashed : *due) {
    judged_[*crashed.task][LocalRankOf(crashed)] = crashed.launch();
    AddCrash(crashed, recovery);
  }
  return true;
}

// Ranks that end alike in one generation are one fault.
void Faults::AddCrash(const Member& crashed, Recovery& recovery) {
  for (v1::Incident& fault : open_) {
    if (Generation{fault.generation()} != crashed.generation()) continue;
    if (!recovery.FailedByItself(crashed)) return;
    if (fault.culprit_ranks_size() < kMostCulpritRanks && Blames(fault, crashed.rank())) return;
    if (fault.kind() == KindOf(crashed.report->exit()))
      return Amend(fault, [&](v1::Incident& incident) { AddCulprit(incident, crashed); });
  }
  Verdict verdict = recovery.JudgeCrash(crashed);
  verdict.incident.set_generation(Number(crashed.generation()));
  Add(verdict);
}

void Faults::Amend(v1::Incident& fault, const std::function<void(v1::Incident&)>& change) {
  change(fault);
  journal_.Update(fault.id(), change);
}

void Faults::OnSeated(const Task& task) {
  judged_[task].clear();
  if (job_.InGeneration(task)) return;
  for (const v1::RankReport& rank : task.report->ranks())
    judged_[task].push_back(Launch{rank.has_exit() ? rank.launch() : 0});
}

void Faults::Restore(const v1::SavedRun& saved) {
  for (const v1::Incident& incident : saved.incidents()) {
    if (incident.open() && incident.interrupted()) open_.push_back(incident);
  }
}

const v1::Incident* Faults::First() const {
  const auto found = absl::c_find_if(open_, [&](const v1::Incident& fault) {
    return Generation{fault.generation()} == job_.run.generation();
  });
  return found == open_.end() ? nullptr : &*found;
}

std::vector<uint32_t> Faults::Ids() const {
  std::vector<uint32_t> ids;
  ids.reserve(open_.size());
  for (const v1::Incident& fault : open_) ids.push_back(fault.id());
  return ids;
}

void Faults::NoteRegrouped() {
  for (const v1::Incident& fault : open_) {
    journal_.Update(fault.id(),
                    [&](v1::Incident& incident) { incident.set_regrouped_time(journal_.time()); });
  }
}

void Faults::NoteRecovered(const Recovery::Resumption& resumption, absl::Duration repeated) {
  // The loss is counted once, however many faults led to it.
  uint64_t lost = resumption.steps_lost.value_or(0);
  for (const v1::Incident& fault : std::exchange(open_, {})) {
    journal_.Update(fault.id(), [&](v1::Incident& incident) {
      incident.set_open(false);
      incident.set_action(resumption.action + ".");
      incident.set_steps_lost(incident.steps_lost() + std::exchange(lost, 0));
      incident.set_steps_lost_known(resumption.steps_lost.has_value());
      if (!resumption.seen) {
        return journal_.Note(
            v1::Event::INFO, "restarted",
            fmt::format("after incident {}: {}.", incident.id(), resumption.action));
      }
      incident.set_restored_time(journal_.time());
      const double seconds = BookCost(incident, resumption.start_up, std::exchange(repeated, {}));
      if (resumption.steps_lost) incident.set_seconds_lost(seconds);
      journal_.Note(
          v1::Event::INFO, "recovered",
          fmt::format("recovered from incident {} in {}. {}.", incident.id(),
                      Describe(absl::Seconds(journal_.time() - incident.interrupted_time())),
                      resumption.action));
    });
  }
}

}  // namespace rollcall::coordinator
