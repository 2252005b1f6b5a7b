// How soon a protected job is restarted after it has stopped moving, if the user has set no limit.
//
// Its restart is cheap and exact, so Rollcall acts long before the process group would, and accepts
// that it may guess wrong. It never guesses twice about the same pause, so a healthy job finishes.
#pragma once

#include <vector>

#include "coordinator/job.h"

namespace rollcall::coordinator {

// Takes in how long the ranks have needed to start, and to go from one step to the next.
void LearnPace(const std::vector<Member>& members, v1::HangRecord& record);

// Infinite if the job is to wait as long as its process group would.
absl::Duration HangLimit(const Job& job, const std::vector<Member>& members);

// The job has been restarted before for a pause at this line, or at this step.
bool HasPausedHereBefore(const Job& job, const std::vector<Member>& members);
// Call it when a generation is ended for passing its HangLimit.
void RememberPause(const Job& job, const std::vector<Member>& members, v1::HangRecord& record);

}  // namespace rollcall::coordinator
