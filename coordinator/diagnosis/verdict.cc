#include "coordinator/diagnosis/verdict.h"

#include <absl/algorithm/container.h>

#include "common/text.h"

namespace rollcall::coordinator {

Verdict::Verdict(v1::Incident::Kind kind, const std::string& summary) {
  incident.set_kind(kind);
  incident.set_summary(summary);
}

Verdict& Verdict::Blame(const Member& member) {
  incident.add_culprit_ranks(Number(member.rank()));
  return Blame(*member.task);
}

Verdict& Verdict::Blame(const Task& task) {
  // Ranks come in order, so those of one task are neighbours.
  if (incident.culprits().empty() || *incident.culprits().rbegin() != task.name) {
    incident.add_culprits(task.name);
  }
  return *this;
}

std::string DescribeAll(const std::vector<Member>& members) {
  return ListInWords(members.size(), [&](size_t i) { return members[i].Describe(); });
}

std::string RanksOf(const std::vector<Member>& members) {
  std::vector<uint32_t> ranks;
  ranks.reserve(members.size());
  for (const Member& member : members) ranks.push_back(Number(member.rank()));
  return NameRanks(ranks);
}

bool Blames(const v1::Incident& incident, Rank rank) {
  return absl::c_linear_search(incident.culprit_ranks(), Number(rank));
}

void Stamp(const Job& job, v1::Incident& incident) {
  if (incident.generation() == 0) incident.set_generation(Number(job.run.generation()));
  if (incident.kind() != v1::Incident::BAD_STEP) incident.set_step(job.steps.furthest);
}

}  // namespace rollcall::coordinator
