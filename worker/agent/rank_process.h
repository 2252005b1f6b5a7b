// One rank process, as its agent sees it: its keeper, its socket and its progress page.
#pragma once

#include <absl/status/statusor.h>
#include <poll.h>

#include <memory>
#include <string>
#include <vector>

#include "common/line_buffer.h"
#include "common/os/files.h"
#include "common/os/process.h"
#include "worker/agent/activity_meter.h"
#include "worker/agent/core/core.h"
#include "worker/agent/fork_server.h"
#include "worker/agent/stack_reader.h"
#include "worker/keeper/protocol.h"
#include "worker/link/progress_page.h"

namespace rollcall::agent {

// The exit to report for a rank that could not be started.
v1::RankExit FailureToStart(const absl::Status& error);

class RankProcess {
 public:
  // With a `server`, the process is a fork of that. If the server fails, the command is run
  // instead.
  static absl::StatusOr<std::unique_ptr<RankProcess>> Start(Launch launch,
                                                            const std::vector<std::string>& command,
                                                            Environment environment,
                                                            const keeper::Label& label,
                                                            ForkServer* server = nullptr);

  // The keeper outlives the rank for as long as it has output to write. Zero until a fork server
  // has told of it, which it does before the keeper becomes a child of the agent.
  pid_t keeper();
  // It has ended, and never had a keeper.
  bool failed_to_start() const { return ended_ && keeper_ == 0; }

  void Watch(std::vector<pollfd>& fds) const;
  // Tells the core what has happened. Never blocks.
  void Poll(Core& core);
  // Tells the core whether the process is frozen, and what a watched one is doing.
  void Inspect(Core& core);
  // Reports the rank as killed if the keeper has not said how it ended.
  void OnKeeperExit(Core& core);

  // It has sent a Greeting.
  bool watched() const { return watched_; }
  // As in RankMessage. Each is empty until the process has sent it.
  const std::string& imports() const { return imports_; }
  const std::string& needs_cold_start() const { return needs_cold_start_; }
  // Whether this process has finished a step.
  bool stepped() const { return stepped_; }
  // It has said that it is resident, or watched.
  bool has_spoken() const { return resident_ || watched_; }
  bool stands_by() const { return stands_by_; }
  pid_t pid() const { return pid_; }
  // For a preloaded process: it has reached its agent, and a Python one has ended its imports.
  bool connected() const { return socket_.valid(); }
  bool warm() const { return warm_; }
  // It was preloaded, and has been given its launch.
  bool woken() const { return woken_; }
  // Set once its keeper has told of it.
  const std::optional<v1::RankExit>& exit() const { return exit_; }

  // Gives a preloaded process this launch.
  void Wake(Core& core, Launch launch, const Environment& variables, const keeper::Label& label);
  // For a rank that is not resident. The answer goes to the core.
  void AskStack(Core& core);
  void Tell(const v1::RankInput& input);
  void Signal(int signal);
  void Relabel(const keeper::Label& label);

 private:
  // Replaces the control socket, and gives the keeper's end.
  absl::StatusOr<Fd> OpenControl();
  absl::Status SpawnKeeper();
  // Gives up on the fork server if it has closed the request, or if `in_any_case`.
  void AwaitFork(bool in_any_case);
  void Accept(Core& core);
  void ReadMessages(Core& core);
  void OnLine(Core& core, const std::string& line);
  void ReadKeeper(Core& core);
  void ReadPage(Core& core);
  void ReadStack(Core& core);
  void Flush();

  Launch launch_{};
  std::vector<std::string> command_;
  Environment environment_;
  keeper::Label label_;
  pid_t keeper_ = 0;
  // Set while a fork server has yet to answer.
  std::optional<Instant> fork_asked_;
  absl::Status start_error_;
  // The process that connected to the socket, which may be a wrapper's child, or else the first.
  pid_t pid_ = 0;
  // The process that the keeper started.
  pid_t command_pid_ = 0;
  bool ended_ = false;
  Fd control_;
  Fd listener_;
  Fd socket_;
  bool resident_ = false;
  bool stepped_ = false;
  bool stands_by_ = false;
  bool warm_ = false;
  bool woken_ = false;
  std::optional<v1::RankExit> exit_;
  bool watched_ = false;
  std::string imports_;
  std::string needs_cold_start_;
  ActivityMeter meter_;
  // While a request for the stack is open.
  std::optional<StackReader> stack_reader_;
  uint64_t page_version_ = 0;
  LineBuffer received_;
  std::string unsent_;
  std::unique_ptr<ProgressPage> page_;
};

}  // namespace rollcall::agent
