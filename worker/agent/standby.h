// Python interpreters that have imported their framework, and wait to become the next ranks.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/clock.h"
#include "worker/agent/rank_process.h"

namespace rollcall::agent {

class Standbys {
 public:
  // With `count` 0 it keeps none.
  Standbys(size_t count, std::vector<std::string> command);
  Standbys(const Standbys&) = delete;
  Standbys& operator=(const Standbys&) = delete;
  ~Standbys();

  // A rank has started with this environment.
  void OnStart(const Environment& environment, Instant now);
  // Starts the interpreters once `rank` has shown what to import, and has had the cores to itself
  // for its own start.
  void Advance(const RankProcess& rank, Instant now);

  // Null if none waits.
  std::unique_ptr<RankProcess> Take();
  bool Keeps(pid_t keeper) const;
  void OnKeeperExit(pid_t keeper);

 private:
  void GiveUp(const std::string& why);

  size_t count_;
  const std::vector<std::string> command_;
  Environment environment_;
  // When the ranks started, until the interpreters have been.
  std::optional<Instant> due_since_;
  std::vector<std::unique_ptr<RankProcess>> waiting_;
};

}  // namespace rollcall::agent
