#include "coordinator/diagnosis/warning_board.h"

#include <absl/algorithm/container.h>

namespace rollcall::coordinator {
namespace {

// Each update is also a write to the history.
constexpr absl::Duration kUpdateEvery = absl::Seconds(1);

}  // namespace

bool WarningBoard::Warn(Topic topic, v1::Incident warning) {
  const auto [open, fresh] = open_.try_emplace(topic);
  Entry& entry = open->second;
  const bool same_kind = !fresh && entry.warning.kind() == warning.kind();
  if (same_kind && absl::c_equal(entry.warning.culprits(), warning.culprits()) &&
      absl::c_equal(entry.warning.culprit_ranks(), warning.culprit_ranks())) {
    const std::string summary = warning.summary() + entry.place;
    if (summary != entry.warning.summary() && job_.now - entry.updated >= kUpdateEvery) {
      entry.warning.set_summary(summary);
      entry.warning.set_evidence(warning.evidence());
      entry.updated = job_.now;
      changes_.push_back({Change::Kind::kUpdated, topic, entry.warning});
    }
    return false;
  }
  Stamp(job_, warning);
  entry = {.warning = warning, .updated = job_.now};
  changes_.push_back({Change::Kind::kRaised, topic, std::move(warning)});
  return true;
}

void WarningBoard::AddStack(Topic topic, const std::string& stack, const std::string& place) {
  Entry& entry = open_.at(topic);
  entry.warning.set_stack(stack);
  entry.warning.set_summary(entry.warning.summary() + place);
  entry.place = place;
  changes_.push_back({Change::Kind::kStackFound, topic, entry.warning, place});
}

void WarningBoard::Clear(Topic topic, const std::string& why) {
  if (open_.erase(topic) > 0)
    changes_.push_back({.kind = Change::Kind::kCleared, .topic = topic, .text = why});
}

std::optional<Topic> WarningBoard::Withdraw(const v1::Incident& fault) {
  const bool foretold = fault.has_exception() && open_.contains(Topic::kException);
  const Topic topic = fault.kind() == v1::Incident::TASK_LOST  ? Topic::kSilence
                      : fault.kind() == v1::Incident::BAD_STEP ? Topic::kLoss
                      : foretold                               ? Topic::kException
                                                               : Topic::kStall;
  const v1::Incident* warning = Find(topic);
  if (warning == nullptr) return std::nullopt;
  const auto& suspects = warning->culprits();
  if (!suspects.empty() && absl::c_find_first_of(suspects, fault.culprits()) == suspects.end())
    return std::nullopt;
  open_.erase(topic);
  return topic;
}

const v1::Incident* WarningBoard::Find(Topic topic) const {
  const auto found = open_.find(topic);
  return found == open_.end() ? nullptr : &found->second.warning;
}

}  // namespace rollcall::coordinator
