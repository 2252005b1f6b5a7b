// The hosts of --hosts, each with its link: their output, their signals and their ends.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <vector>

#include "cli/launch/ssh_link.h"
#include "common/clock.h"
#include "common/os/signals.h"

namespace rollcall::cli {

class Fleet {
 public:
  // The job can begin without the last `spares` hosts.
  Fleet(const std::vector<ListedHost>& hosts, size_t spares, SignalReader signals);

  // Gives each host's greeting, or says which host did not answer and what to try. A spare that
  // does not answer gets a warning and an empty greeting.
  absl::StatusOr<std::vector<tether::Greeting>> Connect();

  // Gives each host its orders, and returns the job's exit status once all have ended. A host whose
  // connection breaks is dialled again while the job goes on. `leaders` run the coordinators.
  absl::StatusOr<int> Run(const std::vector<tether::Orders>& orders,
                          const std::vector<size_t>& leaders);

  const std::vector<tether::Farewell>& farewells() const { return farewells_; }

 private:
  struct Host {
    ListedHost listed;
    // Null between dials, and at the end.
    std::unique_ptr<SshLink> link;
    std::optional<int> status;
    Instant lost;
    bool spare = false;
  };

  void Wait();
  absl::Status Tend(Host& host, const tether::Orders& orders);
  void Forward(int signal);

  std::vector<Host> hosts_;
  SignalReader signals_;
  OutputQueue output_;
  OutputQueue errors_;
  // The job has ended or been told to, so no host is dialled again.
  bool ending_ = false;
  std::vector<tether::Farewell> farewells_;
};

}  // namespace rollcall::cli
