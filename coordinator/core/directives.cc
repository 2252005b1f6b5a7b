#include "coordinator/core/directives.h"

#include <absl/algorithm/container.h>

#include "coordinator/core/drill.h"
#include "coordinator/core/folders.h"

namespace rollcall::coordinator {
namespace {

// News for all agents, such as a safe step, goes to so many in one round and to the others in the
// next, so that heartbeats are answered in between.
constexpr int kMostRoutineDirectives = 1000;

}  // namespace

void Directives::OnMessage(const Task& task, const v1::AgentMessage& message) {
  // A report with news may have crossed the directive on its way, so only a plain heartbeat counts.
  const v1::Report& report = message.report();
  const bool missed = message.has_report() && report.sequence() >= task.report->sequence() &&
                      report.revision() == task.report->revision() &&
                      report.directive() < sent_[task].sequence;
  if (missed || message.has_hello()) sent_[task].content.reset();
}

void Directives::Collect(Messages& messages) {
  const v1::Directive shared = SharedFields();
  if (std::string bytes = shared.SerializeAsString(); bytes != shared_bytes_) {
    shared_bytes_ = std::move(bytes);
    ++shared_version_;
  }
  if (job_.options.spares > 0 && job_.kind.resident && !stands_by_) {
    stands_by_ = absl::c_any_of(
        job_.tasks, [](const Task& task) { return task.same_command && task.report->stands_by(); });
  }
  folder_order_ = FolderOrderOf(job_);
  lease_holder_ = LeaseHolder(job_);
  const bool is_routine = job_.run.stage() == Stage::kRunning && !job_.run.stop() &&
                          !shared.snapshots().schedule().hold();
  int routine_directives = 0;
  for (const Task& task : job_.tasks) {
    if (!task.connection) continue;
    Content content = ContentFor(task);
    Sent& sent = sent_[task];
    if (sent.content == content) continue;
    if (is_routine && sent.content && sent.content->HasOwnPartOf(content) &&
        ++routine_directives > kMostRoutineDirectives) {
      continue;
    }
    v1::Directive& directive = *messages.emplace_back(*task.connection, v1::CoordinatorMessage())
                                    .second.mutable_directive();
    directive = shared;
    directive.set_sequence(++sent.sequence);
    Fill(directive, content, task);
    sent.content = std::move(content);
  }
}

v1::Directive Directives::SharedFields() const {
  v1::Directive directive;
  if (job_.run.outcome()) *directive.mutable_outcome() = *job_.run.outcome();
  if (job_.run.stop()) *directive.mutable_stop() = *job_.run.stop();
  if (job_.run.conclusion())
    directive.set_last_save_seconds(absl::ToDoubleSeconds(TimeForLastSave(job_)));
  if (std::optional<v1::SnapshotOrders> orders = safe_step_.Orders())
    snapshot_saves_.AddTo(*directive.mutable_snapshots() = *std::move(orders));
  directive.set_accepted_replay(job_.replay.accepted_generation());
  directive.set_stop_at(job_.run.stop_at());
  directive.set_resident(job_.kind.resident);
  directive.set_elastic(job_.MinTasks() < job_.tasks.size());
  directive.set_heartbeat_seconds(absl::ToDoubleSeconds(job_.heartbeat_interval));
  directive.set_stop_timeout_seconds(absl::ToDoubleSeconds(job_.options.stop_timeout));
  return directive;
}

Directives::Content Directives::ContentFor(const Task& task) const {
  const Run& run = job_.run;
  Content content{.shared_version = shared_version_,
                  .kill = fence_.ToKill(task),
                  .distrust_through = fence_.DistrustThrough(task),
                  .stack_request = stacks_.RequestsTo(task),
                  .save = last_save_.SaverOf(task)};
  if (const v1::SaveOrder* order = snapshot_saves_.OrderFor(task))
    content.save_snapshot = order->id();
  if (HasFolder(task) && !run.outcome()) {
    content.folder_generation = folder_order_.generation();
    content.folder_run = run.id();
    content.leases = &task == lease_holder_;
  }
  if (run.outcome()) {
    content.order = v1::ORDER_EXIT;
  } else if (run.HasGeneration() && run.Is(task.assignment.generation())) {
    // This includes a task that was evicted and is back, which must not abort before the others
    // are fenced.
    content.order = run.stage() == Stage::kRunning ? v1::ORDER_RUN : v1::ORDER_FENCE;
    content.generation = run.group().id;
    content.barriers_passed = run.barriers_passed();
    content.drill = DrillTargetOf(job_, task);
  } else if (task.KeptOut() && !task.handing_over && !run.conclusion() &&
             !(task.leaving && run.stop()) && !safe_step_.Needs(task)) {
    content.order = v1::ORDER_DRAIN;
  } else if (job_.IsSpare(task)) {
    content.spare = true;
    content.run_begun = run.Begun();
    content.stands_by = stands_by_ && task.same_command;
    content.seed = run.seed();
    content.version = job_.restart.version().first_generation();
  }
  return content;
}

void Directives::Fill(v1::Directive& directive, const Content& content, const Task& task) const {
  directive.set_order(content.order);
  if (job_.options.spec.IsOpen()) directive.set_task(task.name);
  if (content.generation != GenerationId{}) *directive.mutable_assignment() = task.assignment;
  directive.set_barriers_passed(content.barriers_passed);
  for (const Launch launch : content.kill) directive.add_kill(Number(launch));
  directive.set_distrust_through(Number(content.distrust_through));
  directive.set_save(Number(content.save));
  directive.set_drill(Number(content.drill));
  directive.set_stack_request(content.stack_request);
  if (content.spare) {
    directive.mutable_spare()->set_stands_by(content.stands_by);
    directive.mutable_spare()->set_seed(content.seed);
    if (content.version != 0)
      *directive.mutable_spare()->mutable_version() = job_.restart.version();
  }
  if (content.run_begun) {
    directive.mutable_spare()->set_run(Number(job_.run.id()));
    directive.mutable_spare()->set_run_started(job_.run.started());
  }
  if (content.folder_generation != 0)
    (*directive.mutable_folder() = folder_order_).set_leases(content.leases);
  if (content.save_snapshot != 0)
    *directive.mutable_save_snapshot() = *snapshot_saves_.OrderFor(task);
}

}  // namespace rollcall::coordinator
