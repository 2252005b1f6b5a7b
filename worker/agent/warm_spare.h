// The processes that a spare starts ahead of time, one for each of its ranks, so that it can take a
// task's place at once. They run the agent's own command, up to where that waits for its launch.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "worker/agent/waiting_processes.h"

namespace rollcall::agent {

class WarmSpare {
 public:
  WarmSpare(size_t count, std::vector<std::string> command, Environment environment);

  // Ends the processes if they were started with other values of these. Later ones get these.
  void Require(const Environment& variables);
  // For as long as the agent is a spare: starts what is missing, and tells the core how far that
  // has got. `running` counts its ranks that have outlived their generation, and so need no other.
  void Advance(Core& core, size_t running);

  // Null if none waits.
  std::unique_ptr<RankProcess> Take();
  bool Keeps(pid_t keeper) const { return waiting_.Keeps(keeper); }
  void OnKeeperExit(Core& core, pid_t keeper);

 private:
  void NoteEnd(const v1::RankExit& exit);

  const size_t count_;
  const std::vector<std::string> command_;
  const bool python_;
  Environment environment_;
  WaitingProcesses waiting_{"[spare] "};
  // How many have ended since one was last taken.
  size_t ends_ = 0;
  std::string trouble_;
};

}  // namespace rollcall::agent
