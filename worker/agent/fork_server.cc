#include "worker/agent/fork_server.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "common/os/affinity.h"
#include "common/status.h"
#include "common/text.h"

namespace rollcall::agent {
namespace {

// Holds the path of the keeper's program.
constexpr const char* kForkServerVariable = "ROLLCALL_FORK_SERVER";
// In the server: its socket, and the agent's own output, which it passes on to each keeper.
constexpr int kRequestsFd = 3;
constexpr int kAgentOutputFd = 4;
constexpr int kAgentErrorFd = 5;

}  // namespace

absl::StatusOr<std::unique_ptr<ForkServer>> ForkServer::Start(
    const std::vector<std::string>& command, Environment environment,
    const std::vector<int>& cpus) {
  ASSIGN_OR_RETURN(auto ends, SocketPair(SOCK_SEQPACKET));
  // The first ranks have already printed whatever these imports print.
  ASSIGN_OR_RETURN(const Fd nothing, OpenFile("/dev/null", O_RDWR));
  environment[kForkServerVariable] = SiblingProgram("rollcall-keeper");
  ASSIGN_OR_RETURN(const pid_t pid, Spawn({.command = command,
                                           .environment = std::move(environment),
                                           .descriptors = {{STDIN_FILENO, nothing.get()},
                                                           {STDOUT_FILENO, nothing.get()},
                                                           {STDERR_FILENO, nothing.get()},
                                                           {kRequestsFd, ends.second.get()},
                                                           {kAgentOutputFd, STDOUT_FILENO},
                                                           {kAgentErrorFd, STDERR_FILENO}},
                                           .parent_death_signal = SIGKILL,
                                           .reads_signals = true}));
  // OpenMP counts the CPUs as it is loaded.
  if (!cpus.empty()) BindToCpus(pid, cpus);
  return std::make_unique<ForkServer>(pid, std::move(ends.first));
}

ForkServer::~ForkServer() {
  if (pid_ != 0) kill(pid_, SIGKILL);
}

absl::Status ForkServer::Fork(const Fd& control, const std::string& socket_name,
                              const std::string& page_path) {
  return SendWithDescriptors(socket_.get(), socket_name + " " + page_path, {control.get()});
}

ForkServer::Refusal ForkServer::OnExit() {
  pid_ = 0;
  std::array<char, 1024> packet;
  ssize_t size = recv(socket_.get(), packet.data(), packet.size(), MSG_DONTWAIT);
  // Requests that it has left unread cause one reset, ahead of what it sent.
  if (size < 0 && errno == ECONNRESET)
    size = recv(socket_.get(), packet.data(), packet.size(), MSG_DONTWAIT);
  const std::string_view text(packet.data(), std::max<ssize_t>(size, 0));
  // The first word is "cold" or "unforkable".
  return {PlainText(text.substr(text.find(' ') + 1)), text.starts_with("cold ")};
}

}  // namespace rollcall::agent
