// The faults that the job has not recovered from yet. Decisions are taken from this list. The
// journal gets a copy of each, for people.
#pragma once

#include <deque>
#include <vector>

#include "coordinator/core/recovery.h"
#include "coordinator/core/warnings.h"

namespace rollcall::coordinator {

class Faults {
 public:
  Faults(const Job& job, Warnings& warnings, Journal& journal)
      : job_(job), warnings_(warnings), journal_(journal) {}

  // Records the verdict as a fault of the current generation, unless it names another. If it has an
  // id, it takes the place of that incident. Returns its id.
  uint32_t Add(const Verdict& verdict);
  // Records the crashes that are new in the reports. False if the recovery wants to wait first.
  bool AddCrashes(Recovery& recovery);
  // A new holder's exits are news only if it is in the current generation.
  void OnSeated(const Task& task);
  // Takes over the faults that an earlier coordinator left open.
  void Restore(const v1::SavedRun& saved);

  bool empty() const { return open_.empty(); }
  // The first fault of the newest generation, or null.
  const v1::Incident* First() const;
  // The ids of their incidents.
  std::vector<uint32_t> Ids() const;

  void NoteRegrouped();
  // Closes every fault.
  void NoteRecovered(const Recovery::Resumption& resumption, absl::Duration repeated);

 private:
  void AddCrash(const Member& crashed, Recovery& recovery);
  void Amend(v1::Incident& fault, const std::function<void(v1::Incident&)>& change);

  const Job& job_;
  Warnings& warnings_;
  Journal& journal_;
  // Oldest first. Each has the id of its copy in the journal.
  std::deque<v1::Incident> open_;
  // For each local rank, the newest launch whose exit has been dealt with.
  PerTask<std::vector<Launch>> judged_{job_.tasks};
};

}  // namespace rollcall::coordinator
