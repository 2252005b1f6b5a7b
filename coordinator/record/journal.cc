#include "coordinator/record/journal.h"

#include <cmath>

#include "common/status.h"
#include "common/text.h"

namespace rollcall::coordinator {

namespace {

constexpr size_t kMostNotedInBurst = 32;
constexpr double kBurstSeconds = 10;

}  // namespace

void Journal::SetTime(double unix_seconds) {
  time_ = unix_seconds;
  for (auto next = bursts_.begin(); next != bursts_.end();) {
    const bool over = std::abs(time_ - next->second.since) > kBurstSeconds;
    if (over) NoteRest(next->first, next->second);
    next = over ? bursts_.erase(next) : std::next(next);
  }
}

void Journal::Note(v1::Event::Level level, const std::string& kind, const std::string& message) {
  for (auto& [action, burst] : bursts_) NoteRest(action, burst);
  Append(level, kind, message);
}

void Journal::NoteOfTask(v1::Event::Level level, const std::string& kind,
                         const std::string& message, const std::string& action) {
  Burst& burst = bursts_.try_emplace(action, Burst{.since = time_, .level = level, .kind = kind})
                     .first->second;
  if (burst.noted++ < kMostNotedInBurst) return Append(level, kind, message);
  ++burst.counted;
}

void Journal::NoteRest(const std::string& action, Burst& burst) {
  if (burst.counted == 0) return;
  Append(burst.level, burst.kind,
         fmt::format("and {} {}", Count(std::exchange(burst.counted, 0), "more task"), action));
}

void Journal::Append(v1::Event::Level level, const std::string& kind, const std::string& message) {
  v1::Event& event = events_.emplace_back();
  event.set_time(time_);
  event.set_level(level);
  event.set_kind(kind);
  event.set_message(PlainText(message));
  new_events_.push_back(event);
  if (events_.size() > kMaxEvents) events_.pop_front();
}

uint32_t Journal::Open(v1::Incident incident, uint32_t replacing) {
  const v1::Incident* earlier = Find(replacing);
  const uint32_t next = incidents_.empty() ? 1 : incidents_.back().id() + 1;
  const uint32_t id = earlier != nullptr ? replacing : next;
  incident.set_id(id);
  incident.set_open(true);
  incident.set_time(earlier != nullptr ? earlier->time() : time_);
  if (incident.interrupted()) incident.set_interrupted_time(time_);
  // A warning loses no steps, so its cost is known to be zero.
  incident.set_steps_lost_known(!incident.interrupted());
  // A bad step may cost several recoveries, which add up.
  if (earlier != nullptr && earlier->interrupted()) {
    incident.set_steps_lost(earlier->steps_lost());
    *incident.mutable_cost() = earlier->cost();
  }
  if (earlier != nullptr && earlier->kind() == incident.kind())
    incident.set_stack(earlier->stack());
  for (std::string* text :
       {incident.mutable_summary(), incident.mutable_evidence(), incident.mutable_remedy()}) {
    *text = PlainText(*text);
  }
  Note(incident.interrupted() ? v1::Event::ERROR : v1::Event::WARNING, "incident",
       fmt::format("incident {}: {}\n{}{}", id, incident.summary(), Indent(incident.evidence(), ""),
                   incident.remedy()));

  if (earlier == nullptr) incidents_.push_back(incident);
  Update(id, [&](v1::Incident& entry) { entry = incident; });
  if (incidents_.size() > kMaxIncidents) incidents_.pop_front();
  return id;
}

void Journal::Update(uint32_t id, const std::function<void(v1::Incident&)>& change) {
  if (Find(id) == nullptr) return;
  v1::Incident& incident = incidents_[id - incidents_.front().id()];
  const bool was_open = incident.open();
  change(incident);
  if (was_open) incident.set_duration_seconds(DurationOf(incident));
  changed_incidents_.insert(id);
}

void Journal::UpdateOpen(const std::function<void(v1::Incident&)>& change) {
  for (const v1::Incident& incident : incidents_) {
    if (incident.open()) Update(incident.id(), change);
  }
}

void Journal::Clear(uint32_t id, const std::string& how) {
  const v1::Incident* found = Find(id);
  if (found == nullptr || !found->open() || found->interrupted()) return;
  Update(found->id(), [&](v1::Incident& incident) {
    incident.set_open(false);
    incident.set_action("None: " + how + ".");
  });
  Note(v1::Event::INFO, "cleared", fmt::format("incident {} is over: {}", found->id(), how));
}

const v1::Incident* Journal::Find(uint32_t id) const {
  if (incidents_.empty() || id < incidents_.front().id()) return nullptr;
  const size_t index = id - incidents_.front().id();
  return index < incidents_.size() ? &incidents_[index] : nullptr;
}

void Journal::Restore(const v1::SavedRun& saved) {
  events_.insert(events_.begin(), saved.events().begin(), saved.events().end());
  while (events_.size() > kMaxEvents) events_.pop_front();
  incidents_.assign(saved.incidents().begin(), saved.incidents().end());
  // A warning that still holds will be found again.
  for (const v1::Incident& incident : saved.incidents())
    Clear(incident.id(), "the coordinator was restarted");
}

Journal::Changes Journal::TakeChanges() {
  Changes changes{.events = std::exchange(new_events_, {})};
  for (const uint32_t id : std::exchange(changed_incidents_, {})) {
    if (const v1::Incident* incident = Find(id)) changes.incidents.push_back(*incident);
  }
  return changes;
}

}  // namespace rollcall::coordinator
