#include "coordinator/core/core.h"

#include <absl/algorithm/container.h>

#include <csignal>

#include "common/status.h"
#include "coordinator/core/roster.h"

namespace rollcall::coordinator {

Core::Core(Options options, std::optional<v1::SavedRun> saved, uint64_t seed, Time start)
    : random_(seed),
      clock_(start.monotonic),
      now_(start),
      supervisor_(std::make_unique<Supervisor>(std::move(options), std::move(saved), random_.Next(),
                                               start)) {}

void Core::SetTime(Time now) {
  now_ = {clock_.Read(now.monotonic), now.unix_seconds};
  supervisor_->SetTime(now_);
}

const Task* Core::TaskOf(ConnectionId connection) const {
  const auto found = connections_.find(connection);
  const bool current = found != connections_.end() && found->second->connection == connection;
  return current ? found->second : nullptr;
}

v1::CoordinatorMessage& Core::SendTo(ConnectionId connection) {
  return effects_.send.emplace_back(connection, v1::CoordinatorMessage()).second;
}

void Core::OnMessage(ConnectionId from, const v1::AgentMessage& message) {
  const Task* task = TaskOf(from);
  if (task == nullptr) {
    if (message.has_hello() && !connections_.contains(from)) OnHello(from, message.hello());
    return;
  }
  if (job().options.leader && message.has_report() &&
      message.report().revision() == task->report->revision())
    SendTo(from);
  supervisor_->OnMessage(*task, message);
  if (message.has_request()) OnRequest(from, *task, message.request());
  if (message.has_roster_request() && task->member && job().run.Is(message.roster_request())) {
    if (std::optional<v1::Roster> roster = RosterOf(job()))
      *SendTo(from).mutable_roster() = *std::move(roster);
  }
}

void Core::OnHello(ConnectionId from, const v1::Hello& hello) {
  auto admitted = supervisor_->Admit(from, hello);
  if (auto* refusal = std::get_if<v1::Refusal>(&admitted)) {
    *SendTo(from).mutable_refusal() = std::move(*refusal);
  } else {
    connections_[from] = std::get<const Task*>(admitted);
  }
}

void Core::OnRequest(ConnectionId from, const Task& task, const v1::StoreRequest& request) {
  const GenerationId generation = job().run.group().id;
  std::vector<KeyStore::Answer> answers;
  if (!task.member || !task.Has(Rank{request.rank()}) ||
      GenerationId{request.generation_id()} != generation) {
    answers.push_back(KeyStore::Refuse(from, request, "its generation has ended"));
  } else {
    if (std::exchange(store_generation_, generation) != generation) store_ = {};
    answers = store_.Handle(from, request);
  }
  for (KeyStore::Answer& answer : answers) {
    if (TaskOf(answer.connection) != nullptr)
      *SendTo(answer.connection).mutable_reply() = std::move(answer.reply);
  }
}

void Core::OnDisconnected(ConnectionId connection) {
  if (const Task* task = TaskOf(connection)) supervisor_->OnDisconnected(*task);
  connections_.erase(connection);
}

void Core::OnSignal(int signal) {
  supervisor_->pacer().NoteUrgentChange();
  supervisor_->ending().OnSignal(signal);
}

void Core::NoteRefusal(const std::string& peer, const std::string& why) {
  if (refusal_logged_at_ && job().now - *refusal_logged_at_ < absl::Seconds(10)) return;
  refusal_logged_at_ = job().now;
  supervisor_->journal().Note(v1::Event::WARNING, "refused",
                              fmt::format("turned away {}: {}", peer, why));
}

std::string Core::Stop() {
  if (job().run.outcome()) return "The job has already ended.";
  supervisor_->pacer().NoteUrgentChange();
  supervisor_->ending().BeginStop(MakeStop(SIGTERM, kExitDone, "of 'rollcall stop'"));
  return fmt::format("Stopping job '{}'.", job().options.job);
}

absl::StatusOr<std::string> Core::Restart(uint64_t id, bool drill) {
  supervisor_->pacer().NoteUrgentChange();
  return supervisor_->restart().Ask(id, drill);
}

absl::StatusOr<std::string> Core::Drain(const std::string& task) {
  return supervisor_->drains().Drain(task);
}

absl::StatusOr<std::string> Core::Resume(const std::string& task) {
  return supervisor_->drains().Resume(task);
}

void Core::AskStacks() {
  supervisor_->watch().stacks().AskAll();
  supervisor_->pacer().NoteChange();
}

Effects Core::Advance() {
  if (successor_) Serve(*std::exchange(successor_, std::nullopt));
  if (supervisor_->pacer().TakeScan()) {
    // An old run's last record and events go out in one call, and the next run begins in the next.
    successor_ = supervisor_->YieldToLaterLaunch();
    if (!successor_) {
      supervisor_->Scan(effects_.send);
      effects_.exit_status = supervisor_->ExitStatus();
    }
    CloseStaleConnections();
    KeepRecord(job().run.outcome() && !effects_.exit_status && !successor_);
  }
  if (const std::optional<v1::Leader>& leader = job().options.leader) {
    for (auto& [connection, message] : effects_.send) message.set_term(leader->term());
  }
  effects_.journal = supervisor_->journal().TakeChanges();
  return std::exchange(effects_, {});
}

// Every agent dials again, and is then admitted to the new run or told that its own is over.
void Core::Serve(RunId successor) {
  Options options = job().options;
  options.run = successor != RunId{} ? successor : RunId{random_.Next() | 1};
  for (const auto& [connection, task] : std::exchange(connections_, {}))
    effects_.close.push_back(connection);
  supervisor_ =
      std::make_unique<Supervisor>(std::move(options), std::nullopt, random_.Next(), now_);
  replaced_a_run_ = true;
}

void Core::CloseStaleConnections() {
  std::erase_if(connections_, [&](const auto& entry) {
    const bool stale = entry.second->connection != entry.first;
    if (stale) effects_.close.push_back(entry.first);
    return stale;
  });
  // The map's order must not show, or a simulation would not replay.
  absl::c_sort(effects_.close);
}

void Core::KeepRecord(bool outcome_pending) {
  // Until the run has begun, a record would hide that of a run which the agents may yet claim.
  if (!job().run.Begun() && !job().run.outcome() && !replaced_a_run_) return;
  v1::RunRecord record = supervisor_->Record();
  record.set_outcome_pending(outcome_pending);
  const std::string bytes = record.SerializeAsString();
  if (std::exchange(recorded_, bytes) == bytes) return;
  // A new step alone is no reason to write.
  record.set_furthest_step(job().steps.furthest);
  effects_.record = std::move(record);
}

}  // namespace rollcall::coordinator
