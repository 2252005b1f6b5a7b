#include "worker/agent/core/core.h"

#include <algorithm>
#include <csignal>

#include "common/heartbeats.h"
#include "common/status.h"
#include "worker/agent/core/timing.h"

namespace rollcall::agent {
namespace {

// A request for the roster is repeated after this.
constexpr absl::Duration kWaitForRoster = absl::Seconds(1);

// Whether ranks that have finished may end by themselves.
bool Releases(const v1::Outcome& outcome) {
  return outcome.state() != v1::FAILED || outcome.work_done();
}

}  // namespace

Core::Core(CoreOptions options, Instant start)
    : options_(std::move(options)),
      clock_(start),
      now_(start),
      last_contact_(start),
      last_unblocked_(start),
      resident_(options_.resident) {
  directive_.set_stop_timeout_seconds(absl::ToDoubleSeconds(kUsualStopTimeout));
}

void Core::OnConnected(const std::string& address) {
  if (!address.empty() && std::exchange(coordinator_, address) != address)
    handshake_.OnDisconnected("it has not answered");
  handshake_.OnConnected(now_);
  directive_.set_sequence(0);
}

void Core::OnDisconnected(const std::string& why) { handshake_.OnDisconnected(why); }

void Core::OnBadToken(const std::string& why) {
  v1::Refusal refusal;
  refusal.set_message(why);
  OnRefusal(refusal);
  handshake_.OnDisconnected(std::string(handshake_.obstacle()));
}

void Core::OnMessage(const v1::CoordinatorMessage& message) {
  // A leader that has been deposed may not know it yet.
  if (message.term() < term_) return;
  term_ = message.term();
  if (message.has_directive()) OnDirective(message.directive());
  if (message.has_refusal() && !handshake_.admitted()) OnRefusal(message.refusal());
  if (message.has_reply()) relay_.OnReply(message.reply());
  if (message.has_roster() && message.roster().generation().id() == assignment_.generation().id())
    roster_ = message.roster();
}

void Core::OnDirective(const v1::Directive& directive) {
  if (directive.sequence() <= directive_.sequence() || directive_.has_outcome() || departure_)
    return;
  const v1::Generation& offered = directive.assignment().generation();
  const v1::Generation& held = assignment_.generation();
  if (directive.has_assignment() && offered.id() != held.id()) {
    if (offered.number() <= held.number()) return;
    NoteEndOfGeneration();
    assignment_ = directive.assignment();
    if (!first_generation_) first_generation_ = generation();
    snapshots_.OnAssignment(assignment_);
    replay_.OnAssignment(assignment_, RestorableSnapshots());
    barriers_passed_ = 0;
    relay_.OnNewGeneration();
    roster_.Clear();
    roster_asked_.reset();
    if (!resident_) effects_.emplace_back(RenewPorts());
  } else if (directive.has_assignment() && directive_.order() != v1::ORDER_RUN &&
             directive.order() == v1::ORDER_RUN) {
    // A restarted coordinator has not learned yet that this generation is ending.
    return;
  }
  if (!directive.has_assignment() && !directive.has_outcome()) NoteEndOfGeneration();
  if (directive.spare().run() != 0 && !assignment_.has_generation()) {
    assignment_.set_run(directive.spare().run());
    assignment_.set_run_started(directive.spare().run_started());
    assignment_.set_seed(directive.spare().seed());
  }
  if (directive.has_spare() && !directive_.has_spare()) ranks_.Revise();
  if (!directive.task().empty()) task_ = directive.task();
  if (handshake_.Admit()) {
    relay_.OnNewConnection();
    heartbeat_due_ = now_ + absl::Seconds(directive.heartbeat_seconds()) * random_.Uniform();
    said_.clear();
    effects_.emplace_back(
        Say{LogLevel::kInfo, fmt::format("joined job '{}' at {}{}{}", options_.job, coordinator_,
                                         options_.node ? " as " + task_ : "",
                                         directive.has_spare() ? ", as a spare" : "")});
  }
  const bool fence = directive.order() == v1::ORDER_FENCE;
  if (directive.order() != directive_.order()) {
    fence_unanswered_ = fence;
    if (!fence) ranks_.Revise();
  }
  for (const Slot& slot : ranks_.slots()) {
    const bool asked = directive.stack_request() != directive_.stack_request();
    if (asked && slot.alive && !slot.report.has_state())
      effects_.emplace_back(AskStack{slot.launch()});
  }
  if (directive.drill() != directive_.drill() && ranks_.Find(Launch{directive.drill()}) != nullptr)
    effects_.emplace_back(SignalRank{Launch{directive.drill()}, SIGKILL});
  if (directive.last_save_seconds() != directive_.last_save_seconds()) ranks_.Revise();
  directive_ = directive;
  snapshots_.OnDirective(directive);
  resident_ = resident_ || directive.resident();
  barriers_passed_ = std::max(barriers_passed_, directive.barriers_passed());
  // An order about an earlier generation is meant for the agent that held the task before this one.
  const Generation distrusted{directive.distrust_through()};
  if (first_generation_ && distrusted >= *first_generation_)
    distrust_through_ = std::max(distrust_through_, distrusted);
  if (directive.has_stop() && (!stop_ || directive.stop().force())) {
    if (!stop_ && !leaving_) stop_since_ = now_;
    stop_ = directive.stop();
  }
  if (directive.has_outcome()) {
    release_ = Releases(directive.outcome());
    Leave(directive.outcome().exit_status(), LogLevel::kInfo, directive.outcome().summary());
  } else if (directive.order() == v1::ORDER_DRAIN && leaving_) {
    Leave(kExitRequeue, LogLevel::kInfo, "drained; the job goes on without this task");
  }
}

// A restarted coordinator may not know which ranks missed a fence, so the agent keeps track too.
void Core::NoteEndOfGeneration() {
  if (!directive_.has_assignment()) return;
  for (Slot& slot : ranks_.slots()) {
    const v1::RankState& state = slot.report.state();
    if (Generation{state.generation()} == generation() && !state.fenced())
      slot.unfenced_through = generation();
  }
}

void Core::OnRefusal(const v1::Refusal& refusal) {
  handshake_.OnRefusal(refusal, now_);
  switch (refusal.code()) {
    case v1::Refusal::SPEC_NEEDED:
    case v1::Refusal::WRONG_RUN:
      return;
    case v1::Refusal::RUN_OVER:
      return OnRunOver(refusal);
    case v1::Refusal::TASK_TAKEN:
      // This incarnation has been replaced, so its ranks must go.
      for (Slot& slot : ranks_.slots()) ranks_.End(slot, SIGKILL, now_);
      return DropGeneration();
    default:
      break;
  }
  // An agent that is training waits for its own coordinator to come back to that address.
  if (assignment_.has_generation()) return;
  Leave(kExitBadInput, LogLevel::kError,
        fmt::format("the coordinator at {} turned this worker away: {}", coordinator_,
                    refusal.message()));
}

// Nothing is saved, since the checkpoint folder may be a later launch's by now.
void Core::OnRunOver(const v1::Refusal& refusal) {
  if (!refusal.has_outcome())
    return Leave(kExitFailed, LogLevel::kError, "this worker's run is over: " + refusal.message());
  release_ = Releases(refusal.outcome());
  Leave(refusal.outcome().exit_status(), LogLevel::kWarning,
        "this worker's run is over. " + refusal.outcome().summary());
}

void Core::DropGeneration() {
  NoteEndOfGeneration();
  directive_.set_order(v1::ORDER_WAIT);
  directive_.clear_assignment();
}

bool Core::IsCurrent(Launch launch) const {
  return std::ranges::find(ranks_.slots(), launch, &Slot::launch) != ranks_.slots().end();
}

void Core::OnRankPid(Launch launch, int pid) {
  if (Slot* slot = ranks_.Find(launch)) {
    slot->report.set_pid(pid);
    ranks_.Revise();
  }
}

void Core::OnRankMessage(Launch launch, const v1::RankMessage& message) {
  Slot* slot = ranks_.Find(launch);
  if (slot == nullptr) return;
  ranks_.OnWatchedMessage(*slot, message);
  if (message.has_state()) {
    resident_ = true;
    ranks_.OnState(*slot, message.state());
    // The coordinator is choosing a rank for the last save.
    if (directive_.last_save_seconds() > 0 && !directive_.has_assignment()) ranks_.Revise();
  } else if (message.has_losses()) {
    replay_.OnLosses(*slot, message.losses(), RestorableSnapshots());
  } else if (message.has_request()) {
    if (Generation{message.request().generation()} != generation()) return;
    v1::StoreRequest request = message.request();
    request.set_generation_id(assignment_.generation().id());
    request.set_rank(slot->report.rank());
    relay_.OnRequest(launch, request);
  } else if (message.has_stack() && handshake_.admitted()) {
    SendToCoordinator send;
    send.message.mutable_stack()->set_rank(slot->report.rank());
    send.message.mutable_stack()->set_text(message.stack());
    effects_.emplace_back(std::move(send));
  }
}

void Core::OnRankProgress(Launch launch, v1::Progress progress) {
  Slot* slot = ranks_.Find(launch);
  if (slot == nullptr || progress.version() == slot->report.progress().version()) return;
  *slot->report.mutable_progress() = std::move(progress);
  slot->report.clear_activity();
  if (slot->report.pending_collectives().page_version() < slot->report.progress().version())
    slot->report.clear_pending_collectives();
  last_progress_ = now_;
}

void Core::OnRankProcess(Launch launch, v1::RankReport::Process process) {
  if (Slot* slot = ranks_.Find(launch)) slot->report.set_process(process);
}

void Core::OnRankActivity(Launch launch, const std::optional<v1::Activity>& activity, bool ended) {
  if (Slot* slot = ranks_.Find(launch)) slot->SetActivity(activity, ended);
}

void Core::OnRankExit(Launch launch, v1::RankExit exit) {
  Slot* slot = ranks_.Find(launch);
  if (slot == nullptr) return;
  if (release_ && !slot->asked && (exit.status() != 0 || exit.signal() != 0)) {
    effects_.emplace_back(Say{LogLevel::kWarning,
                              fmt::format("rank {} {} after its work was done", slot->report.rank(),
                                          DescribeExit(exit.status(), exit.signal()))});
    if (exit.signal() == 0) exit_status_ = kExitFailed;
  }
  ranks_.OnExit(*slot, std::move(exit), now_);
}

void Core::OnHealth(v1::HostHealth health) {
  const auto summaries = [](const v1::HostHealth& of) {
    std::string text;
    for (const v1::HealthFinding& finding : of.findings()) text += finding.summary();
    return text;
  };
  if (health_ && summaries(*health_) != summaries(health)) ranks_.Revise();
  health_ = std::move(health);
}

void Core::OnWarmth(const v1::SpareReport& report) {
  if (report.warmth() != warmth_.warmth() || report.trouble() != warmth_.trouble()) ranks_.Revise();
  warmth_ = report;
}

Effects Core::Advance() {
  const bool signalled = leaving_ || stop_;
  ranks_.Advance(now_, signalled);
  CheckCoordinator();
  CheckStop();
  AdvanceLoneSave();
  for (Slot& slot : ranks_.slots()) Reconcile(slot);
  ranks_.Advance(now_, signalled);
  if (!resident_) AdvanceSnapshots();
  if (fence_unanswered_ && ranks_.AllFenced()) {
    fence_unanswered_ = false;
    ranks_.Revise();
  }
  Talk();
  if (exit_status_ && !ranks_.AnyAlive()) effects_.emplace_back(Exit{*exit_status_});
  return std::exchange(effects_, {});
}

void Core::Talk() {
  SendToCoordinator send;
  if (handshake_.admitted()) {
    relay_.Flush(now_, absl::Seconds(directive_.heartbeat_seconds()));
    if (NeedsRoster() && directive_.order() == v1::ORDER_RUN &&
        (!roster_asked_ || now_ - *roster_asked_ > kWaitForRoster)) {
      roster_asked_ = now_;
      SendToCoordinator ask;
      *ask.message.mutable_roster_request() = assignment_.generation();
      effects_.emplace_back(std::move(ask));
    }
    const bool urgent = reported_revision_ != ranks_.revision();
    if (!urgent && now_ < heartbeat_due_) return;
    heartbeat_due_ =
        now_ + HeartbeatPause(absl::Seconds(directive_.heartbeat_seconds()), urgent, random_);
    *send.message.mutable_report() = MakeReport();
  } else {
    if (exit_status_ || departure_ || !handshake_.TakeHello(now_)) return;
    *send.message.mutable_hello() = MakeHello();
  }
  effects_.emplace_back(std::move(send));
}

v1::Hello Core::MakeHello() {
  v1::Hello hello;
  hello.set_job(options_.job);
  hello.set_task(task_);
  if (options_.node) {
    *hello.mutable_node() = *options_.node;
    // Its ranks' numbers belong to its task, so it takes another only once they have been ended.
    if (assignment_.has_generation() && !handshake_.task_taken())
      hello.mutable_node()->set_any_task(false);
  }
  *hello.mutable_program() = options_.program;
  if (resident_ && !options_.resident) hello.mutable_program()->set_kind(v1::Program::RESIDENT);
  hello.set_incarnation(static_cast<uint64_t>(options_.incarnation));
  hello.set_spec_digest(options_.spec_digest);
  if (handshake_.spec_needed())
    hello.mutable_spec()->Assign(options_.spec_lines.begin(), options_.spec_lines.end());
  hello.set_command_digest(options_.command_digest);
  hello.set_task_was_taken(handshake_.task_was_taken());
  hello.set_host(options_.host);
  hello.set_pid(options_.pid);
  hello.set_rank_count(options_.rank_count);
  if (!assignment_.has_generation() || directive_.elastic())
    *hello.mutable_machine() = options_.machine;
  *hello.mutable_assignment() = assignment_;
  *hello.mutable_report() = MakeReport();
  return hello;
}

v1::Report Core::MakeReport() {
  reported_revision_ = ranks_.revision();
  v1::Report report;
  report.set_sequence(++reports_);
  report.set_revision(reported_revision_);
  report.set_directive(directive_.sequence());
  report.set_order(directive_.order());
  *report.mutable_generation() = assignment_.generation();
  for (const Slot& slot : ranks_.slots()) *report.add_ranks() = slot.report;
  report.set_resident(resident_);
  if (stop_) *report.mutable_stop() = *stop_;
  if (!resident_) {
    report.mutable_ports()->Assign(ports_.begin(), ports_.end());
    *report.mutable_snapshots() = snapshots_.Report();
    if (replay_.report().ByteSizeLong() > 0) *report.mutable_replay() = replay_.report();
    const Slot& first = ranks_.slots().front();
    if (first.inventory && first.report.rank() == 0 && directive_.has_assignment())
      *report.mutable_inventory() = *first.inventory;
  }
  if (directive_.has_spare()) *report.mutable_spare() = warmth_;
  if (health_) *report.mutable_health() = *health_;
  report.set_stands_by(stands_by_);
  report.set_leaving(leaving_);
  report.set_barriers_passed(barriers_passed_);
  return report;
}

void Core::SayOnce(LogLevel level, const std::string& message) {
  constexpr size_t kMostSaid = 100;
  if (said_.size() > kMostSaid) said_.clear();
  if (said_.insert(message).second) effects_.emplace_back(Say{level, message});
}

}  // namespace rollcall::agent
