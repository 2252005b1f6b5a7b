#include "coordinator/job.h"

#include <algorithm>

#include "common/heartbeats.h"
#include "common/status.h"

namespace rollcall::coordinator {
namespace {

// A large job's heartbeats are rarer, so that together they come at no more than this rate.
constexpr int kMostHeartbeatsPerSecond = 2000;
constexpr int kLeastHeartbeatsInTimeout = 4;

absl::Duration IntervalForSize(const Options& options) {
  return absl::Seconds(options.spec.tasks.size()) / kMostHeartbeatsPerSecond;
}

absl::Duration HeartbeatTimeout(const Options& options) {
  return options.heartbeat_timeout.value_or(
      std::max(absl::Seconds(5), kLeastHeartbeatsInTimeout * IntervalForSize(options)));
}

absl::Duration HeartbeatInterval(const Options& options) {
  const absl::Duration timeout = HeartbeatTimeout(options);
  return std::clamp(IntervalForSize(options), std::min(kUsualHeartbeatInterval, timeout / 10),
                    timeout / kLeastHeartbeatsInTimeout);
}

}  // namespace

std::string Member::Describe() const {
  const std::string pid = rank->pid() > 0 ? fmt::format(", pid {}", rank->pid()) : "";
  return fmt::format("{} (rank {}{} on {})", task->name, rank->rank(), pid, task->host);
}

bool Member::Done() const {
  if (!rank->has_exit()) return State().finished();
  return rank->exit().status() == 0 && rank->exit().signal() == 0 && !rank->exit().asked();
}

bool Member::Ending() const {
  return rank->has_exit() || std::count(task->kill.begin(), task->kill.end(), rank->launch()) > 0;
}

const v1::RankState& Member::State() const {
  const bool current = rank->state().generation() == rank->generation();
  return current ? rank->state() : v1::RankState::default_instance();
}

Job::Job(Options job_options, uint64_t run_id, Instant start)
    : options(std::move(job_options)),
      heartbeat_timeout(HeartbeatTimeout(options)),
      heartbeat_interval(HeartbeatInterval(options)),
      now(start),
      run(run_id),
      stage_since(start) {
  for (const TaskSpec& spec : options.spec.tasks) {
    index_[spec.name.ToString()] = tasks.size();
    tasks.push_back({.name = spec.name.ToString(), .address = spec.address, .heard = start});
  }
}

Task* Job::Find(const std::string& name) {
  const auto found = index_.find(name);
  return found == index_.end() ? nullptr : &tasks[found->second];
}

void Job::Enter(Stage next) {
  stage = next;
  stage_since = now;
  last_progress = now;
  Announce();
}

void Job::Announce() {
  for (Task& task : tasks) task.directive_due = true;
}

bool Job::InDoubt() const {
  return HasGeneration() && adoption && adoption->vouched_for != generation.id() &&
         adoption->tasks_back < adoption->task_count;
}

bool Job::InGeneration(const Task& task) const {
  return task.member && task.holder && task.report->generation().id() == generation.id();
}

std::vector<Member> Job::Members() {
  std::vector<Member> members;
  members.reserve(world_size);
  for (Task& task : tasks) {
    if (!InGeneration(task)) continue;
    for (const v1::RankReport& rank : task.report->ranks()) {
      if (rank.generation() == generation.number()) members.push_back({&task, &rank});
    }
  }
  return members;
}

bool Job::Claimed(const Task& task) const {
  // A claimant asks at least once a second.
  return task.claimed && now - *task.claimed < absl::Seconds(3);
}

std::vector<std::string> NamesOf(const std::vector<Task*>& tasks) {
  std::vector<std::string> names;
  names.reserve(tasks.size());
  for (const Task* task : tasks) names.push_back(task->name);
  return names;
}

}  // namespace rollcall::coordinator
