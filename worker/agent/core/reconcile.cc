// How the agent's core brings its ranks in line with the last directive.
#include <absl/algorithm/container.h>

#include <algorithm>
#include <csignal>

#include "common/heartbeats.h"
#include "worker/agent/core/core.h"

namespace rollcall::agent {
namespace {

constexpr absl::Duration kGraceAfterDeferral = absl::Seconds(1);

}  // namespace

void Core::AdvanceSnapshots() {
  if (replay_.Advance(now_, directive_.accepted_replay())) ranks_.Revise();
  snapshots_.Withhold(replay_.report().withholds());
  std::vector<snapshot::Writer> writers;
  for (const Slot& slot : ranks_.slots()) {
    writers.push_back({.generation = slot.report.generation(),
                       .alive = slot.alive,
                       .said = slot.snapshots ? &*slot.snapshots : nullptr});
  }
  for (snapshot::Operation& operation : snapshots_.Advance(now_, writers))
    effects_.emplace_back(std::move(operation));
  if (snapshots_.TakeNews()) ranks_.Revise();
  for (size_t i = 0; Slot & slot : ranks_.slots()) {
    if (slot.snapshots && slot.generation() == generation())
      ranks_.Tell(slot, SnapshotOrdersFor(i));
    ++i;
  }
}

v1::RankSnapshotOrders Core::SnapshotOrdersFor(size_t local_rank) const {
  v1::RankSnapshotOrders orders = snapshots_.OrdersFor(local_rank, handshake_.admitted());
  // A job that is stopping gets no second replay, so a rank would wait for its last grant in vain.
  const v1::ReplayReport& replay = replay_.report();
  if (stop_ && replay.withholds() && replay.result() == v1::Incident::REPLAY_DIFFERS)
    orders.clear_wants_last();
  const Slot& slot = ranks_.slots()[local_rank];
  orders.set_interpreter(slot.snapshots.value_or(v1::RankSnapshots()).interpreter());
  orders.set_script(slot.earlier_scripts.count);
  orders.set_first_step(slot.earlier_scripts.last_step);
  if (slot.earlier_scripts.restored) orders.clear_restore();
  if (assignment_.snapshots().has_bad_steps())
    *orders.mutable_bad_steps() = assignment_.snapshots().bad_steps();
  if (orders.has_restore() && !orders.restore_is_of_earlier_launch() &&
      orders.restore().id().generation() < assignment_.version().first_generation()) {
    orders.set_restore_is_of_earlier_launch(true);
  }
  orders.set_has_new_version(assignment_.has_version());
  if (PassesOnStop()) orders.set_stop_signal(stop_->signal());
  return orders;
}

Restorable Core::RestorableSnapshots() const {
  Restorable restorable = snapshots_.Known();
  // A snapshot that a rank has written is not held until the task's other ranks have written too.
  for (const Slot& slot : ranks_.slots()) {
    if (!slot.snapshots || !slot.snapshots->has_taken()) continue;
    v1::SnapshotId taken;
    taken.set_run(assignment_.run());
    taken.set_generation(slot.report.generation());
    taken.set_step(slot.snapshots->taken().step());
    if (!absl::c_linear_search(restorable, taken)) restorable.push_back(std::move(taken));
  }
  return restorable;
}

void Core::Reconcile(Slot& slot) {
  if (absl::c_linear_search(directive_.kill(), slot.report.launch()) || (stop_ && stop_->force()))
    ranks_.End(slot, SIGKILL, now_);
  if (PassesOnStop() && !resident_) StopCommand(slot);

  if (exit_status_) {
    if (!release_ || !slot.Finished()) Dismiss(slot);
    if (now_ - exit_since_ > options_.join_timeout) ranks_.End(slot, SIGKILL, now_);
  } else if (directive_.order() == v1::ORDER_DRAIN) {
    Dismiss(slot);
  } else if (!departure_) {
    resident_ ? ReconcileResident(slot) : ReconcileCommand(slot);
  }
  ranks_.Tell(slot, OrdersFor(slot));
}

// A resident rank moves from one generation to the next.
void Core::ReconcileResident(Slot& slot) {
  if (!directive_.has_assignment() || slot.generation() >= generation()) return;
  if (slot.alive) return slot.asked ? Dismiss(slot) : ranks_.Move(slot, assignment_);
  if (directive_.order() == v1::ORDER_RUN) ranks_.Start(slot, assignment_);
}

// A command lives for one generation.
void Core::ReconcileCommand(Slot& slot) {
  if (directive_.order() != v1::ORDER_RUN) return Dismiss(slot);
  if (slot.generation() >= generation()) return;
  if (slot.alive) return Dismiss(slot);
  if (stop_) return ranks_.Skip(slot, assignment_);
  if (!leaving_ && !NeedsRoster()) ranks_.Start(slot, assignment_);
}

void Core::StopCommand(Slot& slot) {
  if (!slot.ChecksForStop()) {
    // Python runs no handler while it is stuck in native code, where SIGTERM would have ended it.
    const bool deferred =
        stop_->signal() == SIGTERM && slot.snapshots && slot.snapshots->defers_sigterm();
    return ranks_.End(slot, stop_->signal(),
                      now_ + (deferred ? kGraceAfterDeferral : absl::InfiniteDuration()));
  }
  // The bound is taken from a reading of the page that is later than the order to stop.
  if (slot.told.empty() || slot.report.stop_bound() != 0) return;
  slot.report.set_stop_bound(slot.report.progress().stop_checks() + 1);
  ranks_.Revise();
}

void Core::Dismiss(Slot& slot) {
  if (resident_ || snapshots_.protects() || slot.IgnoresSigterm()) {
    ranks_.End(slot, SIGKILL, now_);
  } else {
    ranks_.End(slot, SIGTERM, now_ + kTerminationGrace);
  }
}

v1::RankOrders Core::OrdersFor(const Slot& slot) const {
  v1::RankOrders orders;
  if (directive_.has_assignment() || release_) {
    *orders.mutable_place() = ranks_.PlaceOf(slot, assignment_);
  }
  orders.set_fence(directive_.order() == v1::ORDER_FENCE || (departure_ && !exit_status_));
  orders.set_save(departure_ ? departure_->save.Asks(slot)
                             : directive_.save() == slot.report.launch());
  orders.set_stop(PassesOnStop());
  orders.set_stop_at(directive_.stop_at());
  orders.set_release(release_);
  orders.set_barriers_passed(barriers_passed_);
  orders.set_distrust_through(Number(std::max(distrust_through_, slot.unfenced_through)));
  orders.set_stack_request(directive_.stack_request());
  return orders;
}

}  // namespace rollcall::agent
