#include "coordinator/tasks.h"

#include <absl/algorithm/container.h>

#include "common/status.h"
#include "common/text.h"

namespace rollcall::coordinator {

std::string KeyOf(const v1::HealthFinding& finding) {
  return fmt::format("{:.20} {} {} {:.50}", finding.code(), finding.xid(), finding.count(),
                     finding.device());
}

const v1::HealthFinding* Task::HardwareFault() const {
  for (const v1::HealthFinding& finding : report->health().findings()) {
    if (finding.severity() == v1::HealthFinding::FAULT &&
        !absl::c_linear_search(pardoned, KeyOf(finding)))
      return &finding;
  }
  return nullptr;
}

const v1::RankState& Member::State() const {
  const bool current = report->state().generation() == report->generation();
  return current ? report->state() : v1::RankState::default_instance();
}

std::string Member::Describe() const {
  const std::string pid = report->pid() > 0 ? fmt::format(", pid {}", report->pid()) : "";
  return fmt::format("{} (rank {}{} on {})", task->name, rank(), pid, task->host);
}

bool Member::Done() const {
  if (!report->has_exit()) return State().finished();
  return report->exit().status() == 0 && report->exit().signal() == 0 && !report->exit().asked();
}

Tasks::Tasks(const ClusterSpec& spec, Instant start) {
  tasks_.reserve(spec.tasks.size());
  for (const TaskSpec& task : spec.tasks) {
    index_[task.name.ToString()] = tasks_.size();
    tasks_.push_back({.index = tasks_.size(),
                      .name = task.name.ToString(),
                      .address = task.address,
                      .last_heard = start});
  }
}

const Task* Tasks::Find(const std::string& name) const {
  const auto found = index_.find(name);
  return found == index_.end() ? nullptr : &tasks_[found->second];
}

void Tasks::Seat(const Task& task, const v1::Hello& hello) {
  Task& seat = Edit(task);
  seat.holder = Incarnation{hello.incarnation()};
  seat.host = PlainText(hello.host().substr(0, 255));
  seat.pid = hello.pid();
  seat.rank_count = hello.rank_count();
  seat.machine = hello.has_machine() ? std::optional(hello.machine()) : std::nullopt;
  seat.report.Set(hello.report());
  seat.last_claimed.reset();
  // A newly started agent suggests that somebody has mended its host.
  if (hello.assignment().run() == 0) {
    seat.excluded = seat.implicated = false;
    seat.pardoned.clear();
  }
  if (hello.assignment().has_generation() && !seat.assignment.has_generation()) {
    seat.last_generation = GenerationId{hello.assignment().generation().id()};
    seat.last_position = hello.assignment().task_index();
  }
  seat.leaving = seat.lost = seat.beside_old_leader = false;
  if (hello.has_node()) Locate(seat, hello.node());
  if (hello.has_program() && (reference_ == nullptr || !reference_->connection))
    SetReference(seat, hello.program());
  seat.same_command =
      !program_.command().empty() && hello.program().command() == program_.command();
}

void Tasks::SetReference(const Task& task, const v1::Program& program) {
  if (reference_ != nullptr && program.command() != program_.command()) {
    for (Task& other : tasks_) other.same_command = false;
  }
  reference_ = &task;
  program_ = program;
}

// An agent beside the coordinator cannot tell how others reach that machine, but the others can.
void Tasks::Locate(Task& task, const v1::Node& node) {
  if (IsLoopbackHost(coordinator_host_) && !node.address().empty()) {
    for (Task& other : tasks_) {
      if (other.address.host == coordinator_host_) other.address.host = node.coordinator_host();
    }
    coordinator_host_ = node.coordinator_host();
  }
  task.address.host = HostOf(node);
}

void Tasks::Unseat(const Task& task) {
  Task& seat = Edit(task);
  seat.holder.reset();
  seat.connection.reset();
  seat.report.Clear();
  seat.member = false;
  seat.leaving = false;
}

void Tasks::SetAssignment(const Task& task, v1::Assignment assignment) {
  Task& seat = Edit(task);
  if (assignment.has_generation()) {
    seat.last_generation = GenerationId{assignment.generation().id()};
    seat.last_position = assignment.task_index();
  }
  seat.assignment = std::move(assignment);
}

void Tasks::Pardon(const Task& task) {
  Task& seat = Edit(task);
  seat.implicated = false;
  seat.pardoned.clear();
  for (const v1::HealthFinding& finding : task.report->health().findings()) {
    if (finding.severity() == v1::HealthFinding::FAULT) seat.pardoned.push_back(KeyOf(finding));
  }
}

void Tasks::Restore(const Task& task, const v1::TaskRecord& record) {
  Task& seat = Edit(task);
  if (!record.host().empty()) seat.host = record.host();
  seat.lost = record.lost();
  seat.implicated = record.implicated();
  seat.beside_old_leader = record.beside_leader();
  seat.pardoned.assign(record.pardoned().begin(), record.pardoned().end());
}

std::string ListNames(const std::vector<const Task*>& tasks) {
  return ListInWords(tasks.size(), [&](size_t i) { return tasks[i]->name; });
}

}  // namespace rollcall::coordinator
