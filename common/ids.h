// Numbers that must not be mixed up.
#pragma once

#include <cstdint>

namespace rollcall {

// Drawn at random by an agent when it starts.
enum class Incarnation : uint64_t {};

// One stream from an agent. Never used twice by a coordinator.
enum class ConnectionId : uint64_t {};

// One rank process of an agent. Counts from 1, and is never used twice by an incarnation.
enum class Launch : uint32_t {};

// The kind of the collective that a resident rank enters when it has no more steps to take.
inline constexpr const char* kFinishCollective = "finish";

}  // namespace rollcall
