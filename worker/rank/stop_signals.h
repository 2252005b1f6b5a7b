// Keeps a resident rank alive when a scheduler signals every process of the job at once.
#pragma once

namespace rollcall::rank {

// Catches SIGTERM, SIGINT, SIGUSR1 and SIGUSR2, unless the program handles or ignores them. The
// user signals then do nothing. A second SIGINT kills.
void CatchStopSignals();

// The first SIGTERM or SIGINT that was caught, or 0.
int CaughtStopSignal();

// Ends the process as that signal would have.
void DieOfStopSignal();

}  // namespace rollcall::rank
