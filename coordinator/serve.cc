#include "coordinator/serve.h"

#include <sys/resource.h>

#include <csignal>

#include "common/job_registry.h"
#include "common/log.h"
#include "common/rpc/channel.h"
#include "common/signals.h"
#include "common/status.h"
#include "common/text.h"
#include "coordinator/history.h"
#include "coordinator/server.h"

namespace rollcall::coordinator {
namespace {

Time Now() { return {Instant::Now(), UnixSeconds()}; }

bool IsWildcard(const std::string& host) { return host == "::" || host == "0.0.0.0"; }

HostPort DefaultListener(const HostPort& address) {
  if (IsLoopbackHost(address.host)) return address;
  const bool has_ipv6 = TryPort({"::", 0}).ok();
  return {has_ipv6 ? "::" : "0.0.0.0", address.port};
}

// Each agent takes a descriptor.
void RaiseFileLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void LogEvent(const v1::Event& event) {
  Log(event.level() == v1::Event::ERROR     ? LogLevel::kError
      : event.level() == v1::Event::WARNING ? LogLevel::kWarning
                                            : LogLevel::kInfo,
      Trim(event.message()));
}

}  // namespace

absl::StatusOr<int> Serve(ServeOptions options) {
  ASSIGN_OR_RETURN(SignalReader signals,
                   SignalReader::Open({SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2}));
  ConfigureGrpc();
  RaiseFileLimit();

  std::unique_ptr<History> history;
  std::optional<v1::SavedRun> saved;
  if (!options.state_dir.empty()) {
    ASSIGN_OR_RETURN(history, History::Open(options.state_dir));
    ASSIGN_OR_RETURN(saved, history->NewestRun(options.core.job));
  }

  const HostPort listen = options.listen.value_or(DefaultListener(options.core.spec.CoordinatorAddress()));
  const std::string job = options.core.job;
  const size_t tasks = options.core.spec.tasks.size();
  Core core(std::move(options.core), std::move(saved), RandomId(), Now());
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server,
                   Server::Listen(listen, options.token, core, [&] { core.SetTime(Now()); }));
  Log(LogLevel::kInfo, fmt::format("job '{}' has {}; listening on {}", job, Count(tasks, "task"),
                                   listen.ToString()));
  const absl::StatusOr<Fd> entry =
      RegisterJob({job, {IsWildcard(listen.host) ? "localhost" : listen.host, listen.port}});
  if (!entry.ok()) Log(LogLevel::kWarning, Message(entry.status()) + "; clients will need --coordinator");

  bool history_failed = false;
  while (true) {
    server->Poll(Core::kTick);
    core.SetTime(Now());
    while (const std::optional<Signal> signal = signals.Next()) {
      // Schedulers send the user signals to every process, and they are meant for the ranks.
      if (signal->number != SIGUSR1 && signal->number != SIGUSR2) core.OnSignal(signal->number);
    }
    Effects effects = core.Advance();
    const absl::Status written = history ? history->Write(effects.record, effects.journal) : absl::OkStatus();
    if (!written.ok() && !std::exchange(history_failed, true)) {
      Log(LogLevel::kWarning, Message(written) + "; the job goes on, and its history may have gaps");
    }
    for (auto& [connection, message] : effects.send) server->Send(connection, std::move(message));
    for (const ConnectionId connection : effects.close) server->Close(connection);
    for (const v1::Event& event : effects.journal.events) LogEvent(event);
    if (effects.exit_status) return *effects.exit_status;
  }
}

}  // namespace rollcall::coordinator
