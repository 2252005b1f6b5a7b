// Calls to a running coordinator, for the subcommands that people use.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <vector>

#include "common/flags.h"
#include "proto/coordinator.pb.h"

namespace rollcall::cli {

std::vector<Flag> ClientFlags();

// Each call gives up on a coordinator within 2 s, with an error that says which address it tried.
class Client {
 public:
  // With --run, status and events come from that run's record. With --state-dir, they come from
  // there if the run has ended or nobody answers.
  // The coordinator is the leader in --etcd, else --coordinator, else the spec's, else that of this
  // user's one running job. One that stands by is followed to the leader.
  static absl::StatusOr<std::unique_ptr<Client>> Find(Arguments& arguments);
  virtual ~Client() = default;

  // The job is known to have several coordinators, so one that has gone may be replaced.
  virtual bool elected() const = 0;

  virtual absl::StatusOr<v1::JobStatus> GetStatus() = 0;
  // The link to a running coordinator's page, with its secret.
  virtual absl::StatusOr<std::string> GetLink() = 0;
  virtual absl::StatusOr<v1::EventsReply> ListEvents() = 0;
  virtual absl::StatusOr<v1::StacksReply> GetStacks(bool refresh) = 0;
  virtual absl::StatusOr<v1::ControlReply> Stop() = 0;
  // Later calls of GetStatus are then those of a follower, which gets to see the job's end.
  virtual absl::StatusOr<v1::ControlReply> Restart(uint64_t id, bool drill) = 0;
  virtual absl::StatusOr<v1::ControlReply> Drain(const std::string& task) = 0;
  virtual absl::StatusOr<v1::ControlReply> Resume(const std::string& task) = 0;
};

// Writes to standard output at once. A reader that has gone ends the process.
void Print(std::string_view text);

}  // namespace rollcall::cli
