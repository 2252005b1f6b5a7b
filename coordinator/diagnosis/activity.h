// Judges watched ranks by their stacks and their use of the CPU, where steps and collectives show
// nothing.
#pragma once

#include <optional>
#include <vector>

#include "coordinator/diagnosis/verdict.h"

namespace rollcall::coordinator {

// By its collectives or its stack.
bool WaitsForPeers(const Member& member);

// Some rank is at work on an import, a compile, a save or a load, which may take long.
bool AnyAtSlowWork(const std::vector<Member>& members);
// Every rank that has not ended is at work and its stack keeps changing, as in an evaluation.
bool AllAtWork(const std::vector<Member>& members);
// The same for the ranks that wait in no collective, if there are any.
bool AwaitedAtWork(const std::vector<Member>& members);
// The ranks that the others wait for all do more than spin, as in computing a metric or an upload.
bool AwaitedAreProductive(const std::vector<Member>& members);
// They are all in a save or a load, and have not been idle in one place for long.
bool AwaitedWaitForStorage(const std::vector<Member>& members);
bool AnyInModel(const std::vector<Member>& members);

// For how long no rank has moved. A rank that polls or waits for its peers has not, as long as
// another one is blocked.
struct Stillness {
  // With no rank at work either.
  absl::Duration idle;
  // With some rank blocked and idle, and others perhaps busy in one place. A wait for a GPU spins.
  absl::Duration beside_idle_rank;
  // Whatever their use of the CPU.
  absl::Duration any;
};
Stillness MeasureStillness(const std::vector<Member>& members);

// Names the ranks that the others seem to wait for. Nothing if no rank stands out.
std::optional<Verdict> JudgeOddRanks(const std::vector<Member>& members, absl::Duration stalled);
// The same, or else a stall with no culprit.
Verdict JudgeStillness(const std::vector<Member>& members, absl::Duration still);
// For ranks that may well be healthy. The warning still says who is waited for, and where.
void WithholdBlame(v1::Incident& warning);

}  // namespace rollcall::coordinator
