#include "common/status.h"

#include <absl/time/clock.h>
#include <unistd.h>

#include "cli/client.h"
#include "cli/commands.h"
#include "cli/settings.h"
#include "cli/status_text.h"

namespace rollcall::cli {
namespace {

// A watcher outlasts a coordinator that is being started again.
constexpr int kMostMisses = 3;

absl::StatusOr<int> ShowStatus(Arguments& arguments) {
  const bool json = arguments.Switch("json");
  const bool watch = arguments.Switch("watch");
  ASSIGN_OR_RETURN(const std::unique_ptr<Client> client, Client::Find(arguments));
  const char* separator = !watch || json ? "" : isatty(STDOUT_FILENO) != 0 ? "\x1b[H\x1b[2J" : "\n";
  for (std::optional<int> misses;; absl::SleepFor(absl::Seconds(1))) {
    const absl::StatusOr<v1::JobStatus> status = client->GetStatus();
    if (!status.ok() && !misses) return status.status();
    if (!status.ok()) {
      if (++*misses < kMostMisses) continue;
      std::fputs("The coordinator has gone: the job has ended, or is without one.\n", stderr);
      return kExitDone;
    }
    misses = 0;
    Print(separator + (json ? ToJson(*status) + "\n" : DescribeStatus(*status, UseColour())));
    if (!watch || status->state() >= v1::SUCCEEDED) return kExitDone;
  }
}

}  // namespace

Command StatusCommand() {
  return {{.name = "status",
           .summary = "Show whether a job is training, and what is wrong if not",
           .flags = Merge({{"json", "", "The status RPC's reply, as JSON"},
                           {"watch", "", "Refresh every second"},
                           {"state-dir", "DIR", "Read a finished job from here"}},
                          ClientFlags()),
           .examples = "rollcall status --watch\nrollcall status --coordinator node-a:7650 --json"},
          ShowStatus};
}

}  // namespace rollcall::cli
