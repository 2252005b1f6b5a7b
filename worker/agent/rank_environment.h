// The variables by which a framework learns its place.
#pragma once

#include <string>

#include "common/os/process.h"
#include "proto/session.pb.h"
#include "worker/agent/rank_plan.h"
#include "worker/checkpoint/branches.h"

namespace rollcall::agent {

// Says for which ranks the agent keeps standbys: "always" or "if protected". Unset if for none.
inline constexpr const char* kPreloadVariable = "ROLLCALL_STANDBY_WANTED";
// Set for the ranks of an agent that has --protect.
inline constexpr const char* kProtectVariable = "ROLLCALL_PROTECT_FRAMEWORKS";
// Python reads this only as it starts, so a waiting interpreter cannot be given another value.
inline constexpr const char* kHashSeedVariable = "PYTHONHASHSEED";

// A task's ports for one generation: PyTorch's store, JAX's coordinator, and then TensorFlow's
// server in each local rank.
inline constexpr size_t kSharedPorts = 2;

// What every rank of this agent gets, given the agent's own environment. It has no secret, and
// nothing that would tell a framework of another launcher's ranks.
Environment BaseEnvironment(Environment inherited, size_t ranks_on_host);

// Passes the agent's flags about checkpoints on to its ranks.
void AddCheckpointVariables(const checkpoint::Folder& folder, Environment& environment);

// The value of kHashSeedVariable for ranks with this seed: the user's own, if `base` has one.
std::string HashSeedFor(uint64_t seed, const Environment& base);

// What changes with each `rollcall restart`.
Environment VersionVariables(const v1::ProgramVersion& version);

// What changes with each generation. `roster` is empty for resident ranks.
Environment GenerationVariables(const v1::Assignment& assignment, const v1::Roster& roster,
                                const v1::Place& place, size_t rank_count,
                                LocalNumbering numbering);

}  // namespace rollcall::agent
