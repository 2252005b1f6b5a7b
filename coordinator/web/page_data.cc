#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "coordinator/record/cost.h"
#include "coordinator/web/views.h"

namespace rollcall::coordinator {
namespace {

using nlohmann::json;

constexpr size_t kMostBars = 16;
constexpr size_t kMostNamedCells = 256;

// The letters of page.js's legend.
char CellOf(const v1::TaskStatus& task, const v1::RankStatus* rank,
            const std::set<uint32_t>& blamed, bool held_up) {
  if (task.state() == v1::TASK_DONE) return 'd';
  if (task.state() == v1::TASK_SUSPECT || (rank != nullptr && blamed.contains(rank->rank())))
    return 'x';
  if (task.state() == v1::TASK_MISSING || task.state() == v1::TASK_DRAINED) return 'm';
  return task.state() == v1::TASK_READY || task.state() == v1::TASK_SPARE || held_up ? 'w' : 't';
}

json IncidentOf(const v1::Incident& incident) {
  const auto& culprits = incident.culprits();
  return {
      {"id", incident.id()},
      {"time", incident.time()},
      {"open", incident.open()},
      {"interrupted", incident.interrupted()},
      {"summary", incident.summary()},
      {"culprits", std::vector<std::string>(culprits.begin(),
                                            culprits.begin() + std::min(culprits.size(), 16))},
      {"evidence", incident.evidence()},
      {"stack", incident.stack()},
      {"remedy", incident.remedy()},
      {"action", incident.action()},
      {"replay", incident.replay_summary()},
      {"steps_lost", incident.steps_lost()},
      {"steps_lost_known", incident.steps_lost_known()},
      {"cost", DescribeCost(incident)},
      {"duration", incident.duration_seconds()},
      {"seconds", std::max(incident.seconds_lost(), incident.restored_time() - incident.time())}};
}

}  // namespace

json PageData(const v1::JobStatus& status, const std::vector<v1::Sample>& samples,
              int most_incidents) {
  json data = {{"job", status.job()},
               {"state", v1::JobState_Name(status.state())},
               {"summary", status.summary()},
               {"generation", status.generation()},
               {"restarts", status.restarts()},
               {"max_restarts", status.max_restarts()},
               {"useful_share", status.useful_share()},
               {"saved_step", status.saved_step()},
               {"safe_step", status.safe_step()}};
  for (const char* list : {"names", "bars", "samples", "incidents"}) data[list] = json::array();
  std::set<uint32_t> blamed;
  bool held_up = false;
  for (int i = status.incidents_size() - 1;
       i >= std::max(0, status.incidents_size() - most_incidents); --i) {
    const v1::Incident& incident = status.incidents(i);
    data["incidents"].push_back(IncidentOf(incident));
    if (!incident.open()) continue;
    blamed.insert(incident.culprit_ranks().begin(), incident.culprit_ranks().end());
    held_up =
        held_up || (incident.kind() != v1::Incident::RANK_SLOW &&
                    incident.kind() != v1::Incident::RANKS_ALONE &&
                    incident.kind() != v1::Incident::UNPROTECTED &&
                    incident.kind() != v1::Incident::HARDWARE_FAULT &&
                    (incident.kind() != v1::Incident::LOSS_NOT_FINITE || incident.interrupted()) &&
                    incident.kind() != v1::Incident::CHECKPOINT_FAILED &&
                    incident.kind() != v1::Incident::TASK_SILENT);
  }

  std::string cells;
  std::vector<const v1::RankStatus*> timed;
  const auto add = [&](const v1::TaskStatus& task, const v1::RankStatus* rank) {
    cells += CellOf(task, rank, blamed, held_up);
    if (cells.size() <= kMostNamedCells) {
      data["names"].push_back({task.name(), task.state() == v1::TASK_SPARE ? "spare"
                                            : rank == nullptr
                                                ? "no rank"
                                                : "rank " + std::to_string(rank->rank())});
    }
    if (rank != nullptr && rank->compute_seconds() > 0) timed.push_back(rank);
  };
  for (const v1::TaskStatus& task : status.tasks()) {
    if (task.ranks().empty()) add(task, nullptr);
    for (const v1::RankStatus& rank : task.ranks()) add(task, &rank);
  }
  data["cells"] = cells;
  data["timed"] = timed.size();
  if (timed.size() > kMostBars) {
    std::partial_sort(
        timed.begin(), timed.begin() + kMostBars, timed.end(),
        [](const auto* a, const auto* b) { return a->compute_seconds() > b->compute_seconds(); });
    timed.resize(kMostBars);
  }
  for (const v1::RankStatus* rank : timed) {
    data["bars"].push_back({rank->rank(), rank->compute_seconds(),
                            std::max(0.0, rank->step_seconds() - rank->compute_seconds())});
  }
  for (const v1::Sample& sample : samples) {
    data["samples"].push_back(
        {sample.time(), sample.loss(), sample.samples_per_second(), sample.steps_per_second()});
  }
  return data;
}

}  // namespace rollcall::coordinator
