// One connection to a host's tether, through the system's ssh.
#pragma once

#include <absl/status/statusor.h>
#include <poll.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/launch/tether.h"
#include "common/os/files.h"
#include "common/os/output_queue.h"
#include "common/spec/host_list.h"

namespace rollcall::cli {

// The listed host is this machine, which needs no ssh.
bool IsThisMachine(const ListedHost& host);

class SshLink {
 public:
  // ssh's own exit status, for a connection that failed or broke.
  static constexpr int kBroken = 255;

  static absl::StatusOr<std::unique_ptr<SshLink>> Open(const ListedHost& host);
  SshLink() = default;
  SshLink(const SshLink&) = delete;
  SshLink& operator=(const SshLink&) = delete;
  // Closes the connection, which stops what runs at its far end.
  ~SshLink();

  void Watch(std::vector<pollfd>& fds) const;
  // Never blocks. Once the host has its orders, its whole lines go to the queues.
  void Poll(OutputQueue& output, OutputQueue& errors);

  // Sends the orders, and keeps the tether alive from then on.
  absl::Status Start(const tether::Orders& orders);
  void Signal(int signal) const;

  bool started() const { return heartbeat_ != 0; }
  const std::optional<tether::Greeting>& greeting() const { return greeting_; }
  const std::optional<tether::Farewell>& farewell() const { return farewell_; }
  // Set once it has ended.
  const std::optional<int>& status() const { return status_; }
  // What ssh and the host's login wrote before the orders.
  const std::string& preamble() const { return preamble_; }

 private:
  struct Stream {
    Fd fd;
    std::string unfinished;
  };

  // Says whether there was anything to read.
  bool Relay(Stream& stream, OutputQueue& queue);
  void OnLine(std::string_view line, OutputQueue& queue);

  pid_t pid_ = 0;
  pid_t heartbeat_ = 0;
  Fd input_;
  std::array<Stream, 2> streams_;
  std::optional<tether::Greeting> greeting_;
  std::optional<tether::Farewell> farewell_;
  std::optional<int> status_;
  std::string preamble_;
};

}  // namespace rollcall::cli
