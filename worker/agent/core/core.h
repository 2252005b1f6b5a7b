// The agent as a state machine: events and times go in, and effects come out. It has no thread,
// socket or clock. It keeps its ranks in line with the coordinator's last directive, and leaves
// them alone while there is no coordinator.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/os/signals.h"
#include "common/random.h"
#include "worker/agent/core/handshake.h"
#include "worker/agent/core/lone_save.h"
#include "worker/agent/core/rank_table.h"
#include "worker/agent/core/replay_check.h"
#include "worker/agent/core/request_relay.h"
#include "worker/snapshot/core/holder.h"

namespace rollcall::agent {

struct CoreOptions {
  std::string job;
  // If `node` takes any task, this is only a preference, and may be empty.
  std::string task;
  Incarnation incarnation{};
  // Both empty if the agent has no spec.
  std::string spec_digest;
  std::vector<std::string> spec_lines;
  std::string command_digest;
  std::string host;
  int pid = 0;
  v1::Machine machine;
  v1::Program program;
  // Set if the spec is open.
  std::optional<v1::Node> node;
  // For messages.
  std::string coordinator;
  size_t rank_count = 1;
  // The command is known to be resident before it has said so.
  bool resident = false;
  absl::Duration join_timeout = absl::Minutes(10);
  snapshot::HolderOptions snapshots;
};

class Core {
 public:
  // Advance must be called at least this often.
  static constexpr absl::Duration kTick = absl::Milliseconds(50);

  Core(CoreOptions options, Instant start);

  // Sets the time of the calls that follow.
  void SetTime(Instant now) { now_ = clock_.Read(now); }

  // A stream has been opened, which may yet fail. `address` is that of a leader that etcd named.
  void OnConnected(const std::string& address = "");
  void OnDisconnected(const std::string& why);
  void OnBadToken(const std::string& why);
  void OnMessage(const v1::CoordinatorMessage& message);
  void OnSignal(Signal signal);

  // All of these ignore a process that has ended.
  void OnRankPid(Launch launch, int pid);
  void OnRankMessage(Launch launch, const v1::RankMessage& message);
  void OnRankProgress(Launch launch, v1::Progress progress);
  void OnRankProcess(Launch launch, v1::RankReport::Process process);
  void OnRankActivity(Launch launch, const std::optional<v1::Activity>& activity, bool ended);
  void OnRankExit(Launch launch, v1::RankExit exit);

  void OnSnapshotDone(const snapshot::Done& done) { snapshots_.OnDone(done); }
  void OnSavedBytes(uint64_t bytes) { snapshots_.saver().OnSavedBytes(bytes); }

  void OnHealth(v1::HostHealth health);
  // How ready its processes are, for as long as it is a spare.
  void OnWarmth(const v1::SpareReport& report);
  // The command has been seen to call Job::StandBy.
  void NoteStandsBy() { stands_by_ = true; }

  Effects Advance();

  void OfferPorts(std::vector<int> ports) { ports_ = std::move(ports); }

  // Leaves out the time in which the agent itself was stalled.
  Instant now() const { return now_; }
  // The newest ones.
  const v1::Assignment& assignment() const { return assignment_; }
  const v1::Roster& roster() const { return roster_; }
  // The process is the newest of some local rank, whether or not it lives.
  bool IsCurrent(Launch launch) const;
  // Some rank of this agent has been protected.
  bool protects() const { return snapshots_.protects(); }
  // Null unless the agent is a spare.
  const v1::SpareOrder* spare() const {
    return directive_.has_spare() && !exit_status_ ? &directive_.spare() : nullptr;
  }

 private:
  void OnDirective(const v1::Directive& directive);
  void NoteEndOfGeneration();
  void OnRefusal(const v1::Refusal& refusal);
  void OnRunOver(const v1::Refusal& refusal);
  void DropGeneration();

  // These are in leaving.cc.
  void BeginStop(int signal);
  // Ends the ranks, and then exits.
  void Leave(int status, LogLevel level, const std::string& why);
  // The same, for an agent that no coordinator guides: its ranks' state is saved first.
  void SaveAndLeave(int status, LogLevel level, const std::string& why);
  absl::Duration TimeToSaveAlone() const;
  void AdvanceLoneSave();
  bool RanksNeedNoCoordinator() const;
  void CheckCoordinator();
  void CheckStop();
  // The job is stopping, and the ranks are to know it.
  bool PassesOnStop() const { return stop_ && (stops_alone_ || !snapshots_.delays_stop()); }

  // These are in reconcile.cc.
  void AdvanceSnapshots();
  v1::RankSnapshotOrders SnapshotOrdersFor(size_t local_rank) const;
  Restorable RestorableSnapshots() const;
  void Reconcile(Slot& slot);
  void ReconcileResident(Slot& slot);
  void ReconcileCommand(Slot& slot);
  void StopCommand(Slot& slot);
  void Dismiss(Slot& slot);
  v1::RankOrders OrdersFor(const Slot& slot) const;

  Generation generation() const { return Generation{assignment_.generation().number()}; }
  bool NeedsRoster() const {
    return !resident_ && roster_.generation().id() != assignment_.generation().id();
  }
  void Talk();
  v1::Hello MakeHello();
  v1::Report MakeReport();
  void SayOnce(LogLevel level, const std::string& message);

  const CoreOptions options_;
  std::string task_ = options_.task;
  std::string coordinator_ = options_.coordinator;
  // The highest that any coordinator has given.
  int64_t term_ = 0;
  AwakeClock clock_;
  Instant now_;
  Effects effects_;
  RankTable ranks_{options_.rank_count, effects_};
  RequestRelay relay_{effects_};
  snapshot::Holder snapshots_{options_.snapshots, options_.rank_count};
  ReplayCheck replay_{ranks_.slots()};

  Handshake handshake_;
  // Since the agent was last admitted. An outage often alternates between two errors.
  std::set<std::string> said_;
  // The last time at which the agent had a coordinator, and at which it had one or needed none.
  Instant last_contact_;
  Instant last_unblocked_;
  Instant last_progress_;

  v1::Directive directive_;
  v1::Assignment assignment_;
  v1::Roster roster_;
  std::optional<Instant> roster_asked_;
  std::vector<int> ports_;
  bool resident_;
  // A fence is answered once, when no rank can commit any more.
  bool fence_unanswered_ = false;
  uint32_t barriers_passed_ = 0;
  std::optional<Generation> first_generation_;
  Generation distrust_through_{};
  std::optional<v1::HostHealth> health_;
  v1::SpareReport warmth_;
  bool stands_by_ = false;

  uint64_t reports_ = 0;
  uint64_t reported_revision_ = 0;
  Instant heartbeat_due_;
  SeededRandom random_{static_cast<uint64_t>(options_.incarnation)};

  std::optional<v1::Stop> stop_;
  // No coordinator has answered the stop.
  bool stops_alone_ = false;
  bool leaving_ = false;
  Instant stop_since_;
  std::optional<pid_t> interrupted_by_;

  // Set from when the agent gives up on its coordinator. It takes no directive after that.
  struct Departure {
    LoneSave save;
    int status;
    LogLevel level;
    std::string why;
    Instant since;
  };
  std::optional<Departure> departure_;

  // Set once the agent is on its way out. Finished ranks are then released rather than killed.
  std::optional<int> exit_status_;
  Instant exit_since_;
  bool release_ = false;
};

}  // namespace rollcall::agent
