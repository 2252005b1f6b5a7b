#include "coordinator/server/tenure.h"

#include <unistd.h>

#include <csignal>

#include "common/log.h"
#include "common/status.h"
#include "common/text.h"

namespace rollcall::coordinator {
namespace {

Time Now() { return {Instant::Now(), UnixSeconds()}; }

Options OptionsOfCore(const ServeOptions& options, const Lease* lease) {
  Options core = options.core;
  if (lease == nullptr) return core;
  v1::Leader& leader = core.leader.emplace();
  leader.set_address(options.advertise.ToString());
  leader.set_host(PlainText(OwnHostName()));
  leader.set_pid(getpid());
  leader.set_term(lease->term());
  return core;
}

void LogEvent(const v1::Event& event) {
  Log(event.level() == v1::Event::ERROR     ? LogLevel::kError
      : event.level() == v1::Event::WARNING ? LogLevel::kWarning
                                            : LogLevel::kInfo,
      Trim(event.message()));
}

// Only Ctrl-C cuts it short. A launcher sends SIGTERM as soon as its agents have gone.
void AwaitHook(const IncidentHook& hook, SignalReader& signals) {
  while (!hook.Flush(absl::Milliseconds(50))) {
    while (const std::optional<Signal> signal = signals.Next()) {
      if (signal->number == SIGINT) return;
    }
  }
}

}  // namespace

Tenure::Tenure(const ServeOptions& options, Daemon& daemon, std::optional<v1::SavedRun> saved,
               std::unique_ptr<History> history, std::unique_ptr<Lease> lease)
    : daemon_(daemon),
      record_(options.record),
      history_(std::move(history)),
      lease_(std::move(lease)),
      inherited_(lease_ ? saved : std::nullopt),
      core_(OptionsOfCore(options, lease_.get()), std::move(saved), RandomId(), Now()) {
  daemon_.server->Attach(core_, cache_, [this] { core_.SetTime(Now()); });
  if (!options.on_incident.empty()) hook_.emplace(options.on_incident, options.on_incident_timeout);
}

absl::StatusOr<std::optional<int>> Tenure::Turn() {
  daemon_.manager.Tick();
  daemon_.server->Poll(core_.TimeToNextScan());
  if (lease_) RETURN_IF_ERROR(lease_->Check());
  core_.SetTime(Now());
  if (lease_ && lease_->TakeFailedRenewal()) core_.NoteEtcdOutage(lease_->time_to_live());
  while (const std::optional<Signal> signal = daemon_.signals.Next()) {
    // Schedulers send the user signals to every process, and they are meant for the ranks.
    if (signal->number != SIGUSR1 && signal->number != SIGUSR2) core_.OnSignal(signal->number);
  }
  Effects effects = core_.Advance();
  if (effects.record) AddLastStatus(core_, *effects.record);
  if (lease_) RETURN_IF_ERROR(Commit(effects));
  if (history_) KeepHistory(effects);
  for (auto& [connection, message] : effects.send)
    daemon_.server->Send(connection, std::move(message));
  for (const ConnectionId connection : effects.close) daemon_.server->Close(connection);
  Tell(effects.journal);
  return effects.exit_status;
}

absl::Status Tenure::Commit(const Effects& effects) {
  const auto shared = shared_.Update(effects.record, effects.journal, core_.journal());
  return shared ? lease_->Commit(*shared) : absl::OkStatus();
}

void Tenure::KeepHistory(const Effects& effects) {
  if (effects.record && inherited_ && inherited_->record().run() == effects.record->run()) {
    const auto& incidents = inherited_->incidents();
    history_->Write(effects.record, {.incidents = {incidents.begin(), incidents.end()}});
    inherited_.reset();
  }
  history_->Write(effects.record, effects.journal);
}

void Tenure::Tell(Journal::Changes& changes) {
  WebServer* web = daemon_.web.get();
  if (sampler_.Tick(core_.job(), UnixSeconds()) && web != nullptr)
    web->SetSamples(sampler_.samples());
  const bool news = !changes.events.empty() || !changes.incidents.empty();
  if (record_) recorder_.Tick(core_, news, cache_, sampler_);
  for (v1::Event& event : changes.events) {
    if (event.kind() == "ended" && recorder_.Written()) {
      *event.mutable_message() +=
          fmt::format(" To look at it later: rollcall status --run {}", RecordIdOf(core_.job()));
    }
    LogEvent(event);
  }
  if (hook_) hook_->Tick(core_, changes.incidents);
  if (web != nullptr) web->Serve([&] { return cache_.Get(); });
}

void Tenure::Finish() {
  lease_.reset();
  if (core_.job().run.outcome() && daemon_.web) daemon_.web->Finish([&] { return cache_.Get(); });
  // A slow disk or hook must not keep the port or the history from the next coordinator.
  daemon_.server.reset();
  history_.reset();
  recorder_.Finish(core_, sampler_);
  if (hook_) {
    hook_->Finish(core_);
    AwaitHook(*hook_, daemon_.signals);
  }
}

}  // namespace rollcall::coordinator
