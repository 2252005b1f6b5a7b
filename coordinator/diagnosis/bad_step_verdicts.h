// Puts the ranks' accounts of a bad step together.
#pragma once

#include <vector>

#include "coordinator/diagnosis/verdict.h"

namespace rollcall::coordinator {

inline bool HasBadStep(const Member& member) { return member.Observed().has_bad_step(); }

// Ranks whose shards are still finite report nothing, so the rest are waited for only a little.
bool HeardEnoughOfBadStep(const std::vector<Member>& members, absl::Duration waited);

// The earliest that any member has reported. Call it only if one has.
uint64_t FirstBadStep(const std::vector<Member>& members);

// Names the ranks on which that step began to go wrong, if they stand out.
Verdict JudgeBadStep(const std::vector<Member>& members);

}  // namespace rollcall::coordinator
