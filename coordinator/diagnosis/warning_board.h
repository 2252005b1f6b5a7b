// The warnings that are open, at most one on each topic, and what has changed about them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/diagnosis/verdict.h"

namespace rollcall::coordinator {

// A frozen rank counts as a stall.
enum class Topic {
  kSilence,
  kStall,
  kException,
  kSpeed,
  kSaves,
  kLoss,
  kBadStep,
  kAlone,
  kProtection
};

class WarningBoard {
 public:
  struct Change {
    enum class Kind {
      // The warning is new, or takes the place of the topic's last.
      kRaised,
      // The same warning has newer figures.
      kUpdated,
      // `text` is what the stack has added to the summary.
      kStackFound,
      // `text` says why the warning no longer holds.
      kCleared,
    };
    Kind kind;
    Topic topic;
    v1::Incident warning;
    std::string text;
  };

  explicit WarningBoard(const Job& job) : job_(job) {}

  // If the open warning has the same kind and culprits, only brings it up to date and returns
  // false.
  bool Warn(Topic topic, v1::Incident warning);
  void AddStack(Topic topic, const std::string& stack, const std::string& place);
  void Clear(Topic topic, const std::string& why);
  // Drops the warning that was about this fault, if there is one, without clearing it.
  std::optional<Topic> Withdraw(const v1::Incident& fault);
  std::vector<Change> TakeChanges() { return std::exchange(changes_, {}); }

  // Null if none is open.
  const v1::Incident* Find(Topic topic) const;
  // What the stack has added to an open warning's summary.
  const std::string& PlaceOf(Topic topic) const { return open_.at(topic).place; }

 private:
  struct Entry {
    v1::Incident warning;
    std::string place;
    Instant updated;
  };

  const Job& job_;
  std::map<Topic, Entry> open_;
  std::vector<Change> changes_;
};

}  // namespace rollcall::coordinator
