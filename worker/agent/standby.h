// Processes that wait to become the next ranks. For Python there is one for each rank, forked from
// a server that has imported the program's libraries, or else importing them itself. A resident
// program has one, which has got as far as Job::StandBy.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/clock.h"
#include "worker/agent/agent.h"
#include "worker/agent/waiting_processes.h"

namespace rollcall::agent {

class Standbys {
 public:
  // `count` is the number of ranks, and `cpus` are those that the first is bound to.
  Standbys(Preload mode, size_t count, std::vector<std::string> command, std::vector<int> cpus);

  // Forgets all that was learned and started with other values of these variables.
  void Require(const Environment& variables);
  // A rank has started with this environment.
  void OnStart(const Environment& environment, Instant now);
  // Starts the standbys once the generation's `ranks` are past their own start-up, and have shown
  // that a copy of their program would wait to be launched. Call it many times a second.
  void Advance(Core& core, const std::vector<const RankProcess*>& ranks, Instant now);
  // Stops preloading if this rank has shown that to be wrong. Advance does so too.
  void Review(const RankProcess& rank);

  // Null if the rank must start cold.
  std::unique_ptr<RankProcess> Take();
  size_t size() const { return waiting_.size(); }
  bool Keeps(pid_t child) const;
  void OnChildExit(pid_t child);

 private:
  void AdvanceCommand(const RankProcess& rank);
  void AdvancePython(const std::vector<const RankProcess*>& ranks, Instant now);
  absl::Status LearnImports(const std::vector<const RankProcess*>& ranks);
  void Fill(size_t count);
  // That of a standby.
  Environment MakeEnvironment() const;
  void Warn(const std::string& why);
  void GiveUp(const std::string& why);

  const Preload mode_;
  const size_t count_;
  const std::vector<std::string> command_;
  const std::vector<int> cpus_;
  const bool python_;
  Environment environment_;
  // Leaves out the time for which the job was suspended.
  AwakeClock clock_{Instant::Now()};
  // By `clock_`: when the ranks started, and when all were first seen to have taken a step.
  Instant started_at_;
  std::optional<Instant> stepped_at_;
  // This generation's standbys have been started.
  bool filled_ = false;

  // What is known of the program. It holds until that is replaced by `rollcall restart`.
  struct Program {
    bool starts_cold = false;
    bool warned = false;
    // A line from each rank that differs, and a file of the same for the standbys to read.
    std::string imports;
    Fd imports_file;
    // These ranks have told of them, and may yet tell more.
    bool is_learning = true;
    int servers_left = 3;
    std::unique_ptr<ForkServer> server;
  } program_;
  WaitingProcesses waiting_{"[preload] "};
};

}  // namespace rollcall::agent
