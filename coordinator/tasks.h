// The job's tasks: which agent holds each, what it last reported, and whether it is in the group.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/clock.h"
#include "common/ids.h"
#include "common/spec/cluster_spec.h"
#include "coordinator/stored_report.h"
#include "proto/record.pb.h"

namespace rollcall::coordinator {

struct Task {
  // Its position in the spec.
  size_t index = 0;
  std::string name;
  // From the spec. If that is open, the host is the last holder's, and there is no port.
  HostPort address;

  // The one agent that may speak for the task. It stays the holder when its connection drops.
  std::optional<Incarnation> holder;
  std::optional<ConnectionId> connection;
  std::string host;
  int pid = 0;
  uint32_t rank_count = 0;
  // Unset if its agent has not told this coordinator.
  std::optional<v1::Machine> machine;
  // Its agent has the command of the job's reference task.
  bool same_command = false;
  StoredReport report;
  Instant last_heard;
  // When its agent last came back after it had been out of touch.
  std::optional<Instant> last_return;
  // When an agent other than the holder last asked for the task.
  std::optional<Instant> last_claimed;

  // Part of the current generation. After a coordinator restart every task is presumed to be, and
  // has neither a holder nor an assignment until its agent comes back.
  bool member = false;
  // Its place in the last generation that it was part of.
  v1::Assignment assignment;
  // That generation and its position there. Unlike the assignment, a restarted coordinator knows
  // them of a generation that has ended too.
  GenerationId last_generation{};
  size_t last_position = 0;
  // Kept out of the group by `rollcall drain`, until `rollcall resume`.
  bool drained = false;
  // Kept out of the group because its agent was signalled, for as long as that agent lives.
  bool leaving = false;
  // Kept out of the group for its faults, until it is resumed or gets a new agent.
  bool excluded = false;
  // It is to be kept out, but first has to pass on the newest state, which no other task holds.
  bool handing_over = false;

  // It was evicted from a job that was going on, and no agent has come back.
  bool lost = false;
  // Its host has shown itself to be at fault, whether or not the job could do without it.
  bool implicated = false;
  // It shared a host with the last leader, and may have gone down with that.
  bool beside_old_leader = false;
  // The hardware faults that `rollcall resume` has overruled, by KeyOf.
  std::vector<std::string> pardoned;

  // One that is not pardoned, or null.
  const v1::HealthFinding* HardwareFault() const;
  // Nothing says that its ranks would fail.
  bool Sound() const { return HardwareFault() == nullptr && report->spare().trouble().empty(); }
  bool KeptOut() const { return drained || leaving || excluded; }
  bool Available() const { return connection && (!KeptOut() || handing_over); }
  bool Has(Rank rank) const { return Number(rank) - assignment.first_rank() < rank_count; }
};

// The same for as long as a finding holds, and different once it has happened again.
std::string KeyOf(const v1::HealthFinding& finding);

// One rank process. It is valid until its task's next report, or its eviction.
struct Member {
  const Task* task;
  const v1::RankReport* report;

  Rank rank() const { return Rank{report->rank()}; }
  Generation generation() const { return Generation{report->generation()}; }
  Launch launch() const { return Launch{report->launch()}; }
  // What a resident rank has said about that generation. Empty if it has said nothing yet.
  const v1::RankState& State() const;
  // What a watched rank has said. Empty for any other.
  const v1::Observations& Observed() const { return report->observations(); }

  // "worker:1 (rank 1, pid 4312 on node-b)".
  std::string Describe() const;
  // It has finished its work, or exited with 0 of its own accord.
  bool Done() const;
  // It has exited in any other way.
  bool Crashed() const { return report->has_exit() && !Done(); }
  // It has crashed, or has said that it cannot go on in its generation.
  bool Faulted() const { return Crashed() || State().has_failure(); }
};

// Whether the loss on the rank's progress page is a real one. A resident rank has one at each step.
inline bool KnowsLoss(const v1::RankReport& rank) {
  return rank.has_state() ? rank.progress().step_seconds() > 0 : rank.observations().loss_known();
}

// Others see a Task only as const, so these are all the ways in which one changes.
class Tasks {
 public:
  Tasks(const ClusterSpec& spec, Instant start);

  // In the spec's order. They never move.
  auto begin() const { return tasks_.cbegin(); }
  auto end() const { return tasks_.cend(); }
  size_t size() const { return tasks_.size(); }
  const Task& operator[](size_t index) const { return tasks_[index]; }
  // Null if the spec has no such task.
  const Task* Find(const std::string& name) const;

  // The latest of any task.
  const std::optional<Instant>& last_return() const { return last_return_; }

  // In an open spec, the address of the agent that says this.
  const std::string& HostOf(const v1::Node& node) const {
    return node.address().empty() ? coordinator_host_ : node.address();
  }
  // The task whose program the others' are compared with, or null if no agent has joined. It is the
  // first to be seated, for as long as it is connected and SetReference names no other.
  const Task* reference() const { return reference_; }
  const v1::Program& program() const { return program_; }

  void SetReference(const Task& task, const v1::Program& program);

  // Makes the agent that said `hello` the holder.
  void Seat(const Task& task, const v1::Hello& hello);
  // Leaves the task with no holder, and out of the group. Only the Fence calls it.
  void Unseat(const Task& task);
  void NoteClaim(const Task& task, Instant now) { Edit(task).last_claimed = now; }

  void Connect(const Task& task, ConnectionId connection) { Edit(task).connection = connection; }
  void Disconnect(const Task& task) { Edit(task).connection.reset(); }
  void NoteHeard(const Task& task, Instant now) { Edit(task).last_heard = now; }
  void NoteReturn(const Task& task, Instant now) { last_return_ = Edit(task).last_return = now; }
  void StoreReport(const Task& task, const v1::Report& report) { Edit(task).report.Set(report); }

  void SetAssignment(const Task& task, v1::Assignment assignment);
  void SetMember(const Task& task, bool member) { Edit(task).member = member; }
  void SetDrained(const Task& task, bool drained) { Edit(task).drained = drained; }
  void SetExcluded(const Task& task, bool excluded) { Edit(task).excluded = excluded; }
  void SetHandingOver(const Task& task, bool handing) { Edit(task).handing_over = handing; }
  void LetLeave(const Task& task) { Edit(task).leaving = true; }
  void NoteLost(const Task& task) { Edit(task).lost = true; }
  void SetImplicated(const Task& task, bool implicated) { Edit(task).implicated = implicated; }
  // Overrules the hardware faults that its host shows now.
  void Pardon(const Task& task);
  void Restore(const Task& task, const v1::TaskRecord& record);

 private:
  Task& Edit(const Task& task) { return tasks_[task.index]; }
  void Locate(Task& task, const v1::Node& node);

  std::vector<Task> tasks_;
  std::unordered_map<std::string, size_t> index_;
  std::optional<Instant> last_return_;
  std::string coordinator_host_ = "127.0.0.1";
  const Task* reference_ = nullptr;
  v1::Program program_;
};

// A value for each task, kept by the part of the coordinator that it concerns.
template <typename T>
class PerTask {
 public:
  explicit PerTask(const Tasks& tasks) : values_(tasks.size()) {}
  T& operator[](const Task& task) { return values_[task.index]; }
  const T& operator[](const Task& task) const { return values_[task.index]; }

 private:
  std::vector<T> values_;
};

// "worker:0 and worker:2". A long list is cut short.
std::string ListNames(const std::vector<const Task*>& tasks);

}  // namespace rollcall::coordinator
