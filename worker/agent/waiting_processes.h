// Copies of the job's command that were started ahead of time, and wait to become ranks.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "worker/agent/rank_process.h"

namespace rollcall::agent {

// Sets the variables that a process reads before it waits, and says whether that has changed any.
bool Overwrite(Environment& environment, const Environment& variables);

class WaitingProcesses {
 public:
  // `prefix` goes before each line of their output.
  explicit WaitingProcesses(std::string prefix) : prefix_(std::move(prefix)) {}
  WaitingProcesses(const WaitingProcesses&) = delete;
  WaitingProcesses& operator=(const WaitingProcesses&) = delete;
  // Ends them, and waits for their keepers.
  ~WaitingProcesses();

  absl::Status Start(const std::vector<std::string>& command, const Environment& environment,
                     ForkServer* server = nullptr);
  // Ends them. The agent reaps their keepers.
  void Clear() { processes_.clear(); }

  // Each removes a process and returns it, or null: one that is not known to have ended, and the
  // one with this keeper.
  std::unique_ptr<RankProcess> Take();
  std::unique_ptr<RankProcess> Remove(pid_t keeper);

  bool Keeps(pid_t keeper) const;
  size_t size() const { return processes_.size(); }
  auto begin() const { return processes_.begin(); }
  auto end() const { return processes_.end(); }

 private:
  using List = std::vector<std::unique_ptr<RankProcess>>;

  std::unique_ptr<RankProcess> Remove(List::iterator found);

  const std::string prefix_;
  List processes_;
};

}  // namespace rollcall::agent
