// What an agent and a rank's keeper say to each other, over a packet socket.
#pragma once

#include <sys/types.h>

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace rollcall::keeper {

// The keeper's end of the socket. When the agent's end closes, the keeper kills all that it keeps.
inline constexpr int kControlFd = 3;
// With this flag and a pid for its arguments, the keeper takes over a child that it already has: a
// fork of the agent's fork server. That child waits for its output's descriptors on kAdoptedFd.
inline constexpr std::string_view kAdoptFlag = "--adopt";
inline constexpr int kAdoptedFd = 4;

// From the agent, first of all and again in each generation.
struct Label {
  std::string prefix;
  // Empty keeps no log.
  std::string log_path;
  // The rank's log in the run's record, and its greatest size. Empty keeps none.
  std::string record_path;
  size_t record_bytes = 0;
  // The record gets this line before the generation's output.
  std::string heading;
  // Standard output, and standard error.
  std::array<bool, 2> shown = {true, true};
  // The CPUs that the rank is bound to. Empty leaves it free.
  std::vector<int> cpus;
  // The rank gets the keeper's own standard streams, and the foreground of their terminal.
  bool terminal = false;
};

struct SendSignal {
  int signal = 0;
};

// From the fork server, ahead of anything from the keeper that it has made.
struct Forked {
  pid_t keeper = 0;
};

struct Started {
  pid_t pid = 0;
};

// The rank and all its descendants have ended.
struct Ended {
  int status = 0;
  int signal = 0;
  bool out_of_memory = false;
  std::string last_output;
};

// The other side has gone.
struct Closed {};

using Packet = std::variant<Label, SendSignal, Forked, Started, Ended, Closed>;

// Neither blocks.
void Send(int fd, const Packet& message);
std::optional<Packet> Receive(int fd);

}  // namespace rollcall::keeper
