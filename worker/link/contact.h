// How a rank finds its agent. Names rather than inherited descriptors are used, so that they get
// through any wrapper.
#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "common/os/files.h"

namespace rollcall {

// The name of a Unix stream socket in the abstract namespace. It carries proto/rank.proto.
inline constexpr const char* kAgentSocketVariable = "ROLLCALL_AGENT_SOCKET";
// The path of the rank's progress page.
inline constexpr const char* kProgressPageVariable = "ROLLCALL_PROGRESS_PAGE";
// Set in a process that must wait for a Launch. For Python it lists what to import first.
inline constexpr const char* kStandbyVariable = "ROLLCALL_STANDBY";

// The agent's flags of these names, for ranks that choose their own checkpoint.
inline constexpr const char* kCheckpointDirVariable = "ROLLCALL_RANK_CHECKPOINT_DIR";
// The path of memory that the agent owns and never reads. JAX ranks keep their compiled code in it.
inline constexpr const char* kCompiledCodeVariable = "ROLLCALL_COMPILED_CODE";
inline constexpr const char* kResumeFromVariable = "ROLLCALL_RESUME_FROM";
inline constexpr const char* kCheckpointKeepVariable = "ROLLCALL_CHECKPOINT_KEEP";
// The numbers `run` and `scheduler_key` of a checkpoint::Folder.
inline constexpr const char* kRunVariable = "ROLLCALL_RANK_RUN";
inline constexpr const char* kSchedulerKeyVariable = "ROLLCALL_RANK_SCHEDULER_KEY";

inline constexpr size_t kMaxRankMessageBytes = 4 << 20;

// Both sockets are non-blocking.
absl::StatusOr<Fd> ListenForRank(const std::string& name);
absl::StatusOr<Fd> ConnectToAgent(const std::string& name);

}  // namespace rollcall
