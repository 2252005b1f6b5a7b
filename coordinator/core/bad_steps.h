// Decides what follows from a step that has left the weights not finite.
//
//   bad ──► go back, and take it again ──► good: a passing fault, which counts against its host
//                                      └─► bad: the data or the code. Stop, or skip its batch.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/core/exclusion.h"
#include "coordinator/diagnosis/verdict.h"
#include "coordinator/record/journal.h"

namespace rollcall::coordinator {

class BadSteps {
 public:
  // The job fails rather than go back for more than kMost bad steps within kWindow steps.
  static constexpr int kMost = 10;
  static constexpr uint64_t kWindow = 1000;

  struct Decision {
    // If its incident has an id, it takes the place of that earlier account of the same step.
    Verdict verdict;
    bool ends_job = false;
  };

  // All that a restarted coordinator needs is in `record`.
  BadSteps(const Job& job, v1::BadStepRecord& record, Exclusion& exclusion, Journal& journal)
      : job_(job), record_(record), exclusion_(exclusion), journal_(journal) {}

  // For the running stage. A decision ends the generation: record it, and then call NoteRecorded.
  std::optional<Decision> Advance(const std::vector<Member>& members);
  void NoteRecorded(uint32_t incident) { record_.mutable_fault()->set_id(incident); }
  // Some rank has reported a bad step, and the others are being heard.
  bool is_deciding() const { return reported_since_.has_value(); }
  // The next generation must take the same steps with the same draws.
  bool replays() const { return record_.suspect() != 0; }

  // Adds the orders of the generation that `group` is about to become.
  void Plan(const std::vector<const Task*>& group, std::vector<v1::SnapshotPlan>& plans);

 private:
  Decision GoBack(Verdict verdict, uint64_t step);
  Decision Skip(Verdict verdict, const std::vector<Member>& members);
  // Says whether the job may go back for one more.
  bool CountWithinLimit(uint64_t step);
  void NoteSuspectPassed();
  // Null unless the suspect step is being skipped.
  v1::SkippedStep* SkipOfSuspect();

  const Job& job_;
  v1::BadStepRecord& record_;
  Exclusion& exclusion_;
  Journal& journal_;
  std::optional<Instant> reported_since_;
};

// A sentence after a space for the closing message, if steps have been skipped.
std::string DescribeSkips(const Job& job);

}  // namespace rollcall::coordinator
