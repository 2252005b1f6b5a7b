#include "cli/commands.h"
#include "cli/follow.h"
#include "cli/status_text.h"
#include "common/random.h"
#include "common/text.h"

namespace rollcall::cli {
namespace {

using Status = v1::RestartStatus;

constexpr absl::Duration kPause = absl::Milliseconds(100);
// A large job's status is cached, and may be from before the request.
constexpr absl::Duration kOldestStatus = absl::Seconds(5);

// Prints how the drill's recovery went, and gives the exit status.
int ReportDrill(const v1::JobStatus& job) {
  for (const v1::Incident& incident : job.incidents()) {
    if (incident.id() != job.restart().incident()) continue;
    Print(DescribeIncident(incident, false, false));
    const bool passed =
        incident.restored_time() > 0 && incident.replay() != v1::Incident::REPLAY_DIFFERS;
    return passed ? kExitDone : kExitFailed;
  }
  return kExitFailed;
}

// Nothing while the restart is under way.
std::optional<int> Report(const v1::JobStatus& job) {
  const Status& restart = job.restart();
  const bool has_ended =
      job.state() == v1::SUCCEEDED || job.state() == v1::STOPPED || job.state() == v1::FAILED;
  const bool is_under_way =
      restart.state() == Status::RESTART_PREPARING || restart.state() == Status::RESTART_STARTING;
  if (is_under_way && !has_ended) return std::nullopt;
  const int status = restart.drill()                           ? ReportDrill(job)
                     : restart.state() == Status::RESTART_DONE ? kExitDone
                                                               : kExitFailed;
  if (is_under_way) Print(PlainText(job.summary()) + "\n");
  return status;
}

absl::StatusOr<int> Restart(Arguments& arguments) {
  const bool drill = arguments.Switch("drill");
  RETURN_IF_ERROR(arguments.status());
  ASSIGN_OR_RETURN(const std::unique_ptr<Client> client, Client::Find(arguments));
  const uint64_t id = RandomId();
  ASSIGN_OR_RETURN(const v1::ControlReply reply, client->Restart(id, drill));
  std::string said = PlainText(reply.message());
  Print(said + "\n");
  std::optional<int> exit_status;
  std::optional<Instant> unseen_since;
  const auto look = [&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const v1::JobStatus job, client->GetStatus());
    if (job.restart().id() != id) {
      if (!unseen_since) unseen_since = Instant::Now();
      if (Instant::Now() - *unseen_since < kOldestStatus) return true;
      Print("The job is no longer at this restart. 'rollcall status' shows where it is.\n");
      return false;
    }
    const std::string summary = PlainText(job.restart().summary());
    if (std::exchange(said, summary) != summary) Print(summary + "\n");
    exit_status = Report(job);
    return !exit_status;
  };
  RETURN_IF_ERROR(Follow(*client, kPause, look).status());
  return exit_status.value_or(kExitFailed);
}

}  // namespace

Command RestartCommand() {
  std::vector<Flag> flags = ClientFlags();
  flags.push_back({"drill", "", "Kill a rank instead, and report how the job recovers"});
  return {{.name = "restart",
           .summary = "Run a protected job's new code and settings, and lose no step",
           .flags = std::move(flags),
           .examples = "rollcall restart\nrollcall restart --drill"},
          Restart};
}

}  // namespace rollcall::cli
