// The coordinator as a state machine: events and times go in, and effects come out. It has no
// thread, socket or clock.
//
//   gathering ──► running ──► fencing ──► gathering ...      and from any of them to ended
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/random.h"
#include "coordinator/admission.h"
#include "coordinator/ending.h"
#include "coordinator/key_store.h"
#include "coordinator/recovery.h"

namespace rollcall::coordinator {

// To be carried out in this order, so that nothing is announced before it is recorded.
struct Effects {
  std::optional<v1::RunRecord> record;
  Journal::Changes journal;
  std::vector<std::pair<ConnectionId, v1::CoordinatorMessage>> send;
  std::vector<ConnectionId> close;
  std::optional<int> exit_status;
};

struct Time {
  Instant monotonic;
  double unix_seconds = 0;
};

class Core {
 public:
  // Advance must be called at least this often.
  static constexpr absl::Duration kTick = absl::Milliseconds(50);

  Core(Options options, std::optional<v1::SavedRun> saved, uint64_t seed, Time start);

  // Sets the time of the calls that follow.
  void SetTime(Time now);

  // These take constant time, but for a hello, and leave the decisions to Advance.
  void OnMessage(ConnectionId from, const v1::AgentMessage& message);
  void OnDisconnected(ConnectionId connection);
  void OnSignal(int signal);
  // Logs a call that the server turned away, but not more than one in a while.
  void NoteRefusal(const std::string& peer, const std::string& why);

  // Requests from clients. Each returns a sentence for the user.
  std::string Stop();
  absl::StatusOr<std::string> Drain(const std::string& task);
  absl::StatusOr<std::string> Resume(const std::string& task);

  void NoteFollower() { ending_.NoteFollower(); }
  // Forgets the stacks that it has, and asks every rank for a new one.
  void AskStacks();
  const Stacks& stacks() const { return watch_.stacks(); }

  Effects Advance();

  v1::JobStatus Status();
  const Job& job() const { return job_; }

 private:
  void OnHello(ConnectionId from, const v1::Hello& hello);
  void OnReport(Task& task, const v1::Report& report);
  void OnRequest(ConnectionId from, const Task& task, const v1::StoreRequest& request);
  // The task that the connection speaks for, or null.
  Task* TaskOf(ConnectionId connection);

  void Step();
  void Gather();
  // Says whether the job may start.
  bool PassPreflight(const std::vector<Task*>& group);
  void Run();
  void PassBarriers(const std::vector<Member>& members);
  v1::Directive DirectiveFor(const Task& task) const;
  v1::RunRecord Record() const;

  SeededRandom random_;
  AwakeClock clock_;
  Job job_;
  Admission admission_;
  Ending ending_{job_};
  Watch watch_{job_};
  Recovery recovery_{job_, watch_};

  // An entry is stale if its task has since been given another connection, or none.
  std::map<ConnectionId, Task*> connections_;
  KeyStore store_;
  uint64_t store_generation_ = 0;

  // Something has happened that should not wait for the next tick.
  bool urgent_ = true;
  Instant last_step_;
  Instant not_before_;
  std::optional<Instant> told_refusal_at_;
  std::string told_waiting_;
  Instant told_waiting_at_;
  std::string recorded_;
  Effects effects_;
};

}  // namespace rollcall::coordinator
