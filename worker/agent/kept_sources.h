// The memory in which Python ranks keep the program's files as they were at the launch or at the
// last `rollcall restart`, so that a recovery runs the same code. The agent only owns the memory,
// and never reads it. The ranks fill it and bound it: see worker/python/rollcall/_sources.
#pragma once

#include <absl/status/statusor.h>

#include <set>
#include <string>
#include <vector>

#include "common/os/files.h"

namespace rollcall::agent {

// Holds KeptSources::Path(). A process that is given a new, empty one runs the files on disk.
inline constexpr const char* kKeptSourcesVariable = "ROLLCALL_KEPT_SOURCES";

class KeptSources {
 public:
  static absl::StatusOr<KeptSources> Create();

  // Other processes of this user can open it for as long as this object lives.
  std::string Path() const { return PathOf(memory_); }

  // Warns once of each script on the command line that no rank can keep, such as a shell wrapper,
  // if it has been modified since `launched`, in Unix seconds.
  void WarnOfChanges(const std::vector<std::string>& command, double launched);

 private:
  explicit KeptSources(Fd memory) : memory_(std::move(memory)) {}

  Fd memory_;
  std::set<std::string> warned_of_;
};

}  // namespace rollcall::agent
