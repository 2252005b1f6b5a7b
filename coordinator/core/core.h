// The coordinator as a state machine: events and times go in, and effects come out. It has no
// thread, socket or clock. This class keeps the connections and the keys, and the Supervisor takes
// the decisions.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "coordinator/core/key_store.h"
#include "coordinator/core/supervisor.h"

namespace rollcall::coordinator {

// To be carried out in this order, so that nothing is announced before it is recorded.
struct Effects {
  std::optional<v1::RunRecord> record;
  Journal::Changes journal;
  Messages send;
  std::vector<ConnectionId> close;
  std::optional<int> exit_status;
};

class Core {
 public:
  // `saved` is the newest run of this job in the history, if there is one.
  Core(Options options, std::optional<v1::SavedRun> saved, uint64_t seed, Time start);

  // Sets the time of the calls that follow.
  void SetTime(Time now);

  // On average these take no longer in a large job than in a small one. They leave the decisions to
  // Advance.
  void OnMessage(ConnectionId from, const v1::AgentMessage& message);
  void OnDisconnected(ConnectionId connection);
  void OnSignal(int signal);
  // Logs a call that the server turned away, but not more than one in a while.
  void NoteRefusal(const std::string& peer, const std::string& why);
  // A renewal of this leader's lease, which lasts for `lease`, has failed.
  void NoteEtcdOutage(absl::Duration lease) { supervisor_->NoteEtcdOutage(lease); }

  // Requests from clients. Each returns a sentence for the user.
  std::string Stop();
  absl::StatusOr<std::string> Restart(uint64_t id, bool drill);
  absl::StatusOr<std::string> Drain(const std::string& task);
  absl::StatusOr<std::string> Resume(const std::string& task);

  // A client will ask again soon, and should get to see the outcome.
  void NoteFollower() { supervisor_->ending().NoteFollower(); }
  // Forgets the stacks that it has, and asks every rank for a new one.
  void AskStacks();

  Effects Advance();
  // Advance must be called again within this time.
  absl::Duration TimeToNextScan() const { return supervisor_->pacer().TimeToNextScan(); }
  // Advance should be called before any further message is handled.
  bool HasUrgentChange() const { return supervisor_->pacer().urgent(); }

  // For showing the job to people. A reference is good until the next event.
  const Job& job() const { return supervisor_->job(); }
  const Journal& journal() const { return supervisor_->journal(); }
  const LostTime& lost_time() const { return supervisor_->lost_time(); }
  const Watch& watch() const { return supervisor_->watch(); }

 private:
  void OnHello(ConnectionId from, const v1::Hello& hello);
  void OnRequest(ConnectionId from, const Task& task, const v1::StoreRequest& request);
  // The task that the connection speaks for, or null.
  const Task* TaskOf(ConnectionId connection) const;
  v1::CoordinatorMessage& SendTo(ConnectionId connection);
  void CloseStaleConnections();
  void KeepRecord(bool outcome_pending);
  void Serve(RunId successor);

  SeededRandom random_;
  AwakeClock clock_;
  Time now_;
  std::unique_ptr<Supervisor> supervisor_;
  // An entry is stale if its task has since been given another connection, or none.
  std::unordered_map<ConnectionId, const Task*> connections_;
  KeyStore store_;
  GenerationId store_generation_{};
  std::optional<Instant> refusal_logged_at_;
  std::optional<RunId> successor_;
  // The supervisor has taken the place of one that had adopted an earlier run.
  bool replaced_a_run_ = false;
  // The last record that was given out, serialized.
  std::string recorded_;
  Effects effects_;
};

}  // namespace rollcall::coordinator
