// One Python interpreter that has imported the program's libraries, and forks a keeper with a
// standby on request. Its other half is worker/python/rollcall/_standby/fork_server.py.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

#include "common/os/files.h"
#include "common/os/process.h"

namespace rollcall::agent {

class ForkServer {
 public:
  // Why a server has ended by itself.
  struct Refusal {
    // A clause. Empty if it has given no reason.
    std::string why;
    // Not even an interpreter for each rank could preload these imports.
    bool needs_cold_start = false;
  };

  // `environment` is a standby's. `cpus` are those that the ranks are bound to, if they are.
  static absl::StatusOr<std::unique_ptr<ForkServer>> Start(const std::vector<std::string>& command,
                                                           Environment environment,
                                                           const std::vector<int>& cpus);
  ForkServer(pid_t pid, Fd socket) : pid_(pid), socket_(std::move(socket)) {}
  ForkServer(const ForkServer&) = delete;
  ForkServer& operator=(const ForkServer&) = delete;
  // Kills it. The processes that it has forked live on.
  ~ForkServer();

  pid_t pid() const { return pid_; }
  // Does not wait, even if the server is still importing. keeper::Forked then comes on the other
  // end of `control`, or else that is closed. The new keeper becomes a child of this process.
  absl::Status Fork(const Fd& control, const std::string& socket_name,
                    const std::string& page_path);
  // Call it once the process has been reaped.
  Refusal OnExit();

 private:
  pid_t pid_;
  Fd socket_;
};

}  // namespace rollcall::agent
