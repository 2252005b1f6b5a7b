// Calls to a running coordinator, for the subcommands that people use.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <vector>

#include "common/flags.h"
#include "proto/coordinator.pb.h"

namespace rollcall::cli {

std::vector<Flag> ClientFlags();

// Each call gives up within 2 s, with an error that says which address it tried.
class Client {
 public:
  // With --state-dir, status and events come from there if the run has ended or nobody answers.
  // The coordinator is --coordinator, else the spec's, else that of this user's one running job.
  static absl::StatusOr<std::unique_ptr<Client>> Find(Arguments& arguments);
  virtual ~Client() = default;

  virtual absl::StatusOr<v1::JobStatus> GetStatus() = 0;
  virtual absl::StatusOr<v1::EventsReply> ListEvents() = 0;
  virtual absl::StatusOr<v1::StacksReply> GetStacks(bool refresh) = 0;
  virtual absl::StatusOr<v1::ControlReply> Stop() = 0;
  virtual absl::StatusOr<v1::ControlReply> Drain(const std::string& task) = 0;
  virtual absl::StatusOr<v1::ControlReply> Resume(const std::string& task) = 0;
};

// The newest run in a --state-dir.
struct RecordedJob {
  bool ended = false;
  v1::JobStatus status;
  v1::EventsReply events;
};
absl::StatusOr<RecordedJob> ReadRecordedJob(const std::string& folder, const std::string& job);

// Writes to standard output at once. A reader that has gone ends the process.
void Print(std::string_view text);

}  // namespace rollcall::cli
