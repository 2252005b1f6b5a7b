#include "coordinator/diagnosis/activity.h"

#include <absl/algorithm/container.h>

#include <map>

#include "common/status.h"
#include "common/text.h"
#include "coordinator/diagnosis/collectives.h"

namespace rollcall::coordinator {
namespace {

// An agent reads a rank's use of the CPU about once a second, so it takes two to call it idle.
constexpr double kIdleSeconds = 2;
// Slow work may also wait, for a slow file system or for another rank's lock.
constexpr double kIdleSecondsInSlowWork = 30;
constexpr double kSameStackSeconds = 1.5;

constexpr const char* kRemedy =
    "'rollcall stacks' shows where each rank is now. If this wait is meant to take long, wrap it "
    "in rollcall.phase().";

const v1::Activity& Of(const Member& member) { return member.report->activity(); }

bool Exiting(const Member& member) {
  return member.report->has_exit() || member.Observed().exiting();
}

bool AtWork(const Member& member) {
  return member.report->has_activity() && !IsWaiting(member) &&
         Of(member).idle_seconds() < kIdleSeconds &&
         (Of(member).same_stack_seconds() < kSameStackSeconds || Of(member).productive());
}

// Whether there are ranks that neither wait for their peers nor exit, and `holds` for each.
template <typename Predicate>
bool AllAwaited(const std::vector<Member>& members, Predicate holds) {
  const std::vector<Member> awaited = Select(
      members, [](const Member& member) { return !Exiting(member) && !WaitsForPeers(member); });
  return !awaited.empty() && absl::c_all_of(awaited, holds);
}

bool IdleInOnePlace(const Member& member) {
  return std::min(Of(member).idle_seconds(), Of(member).same_stack_seconds()) >=
         kIdleSecondsInSlowWork;
}

bool InRendezvous(const Member& member) { return Of(member).kind() == v1::Activity::RENDEZVOUS; }

// The members for which `odd` is true, unless that is all of them.
template <typename Predicate>
std::vector<Member> SomeOf(const std::vector<Member>& members, Predicate odd) {
  std::vector<Member> some = Select(members, odd);
  if (some.size() == members.size()) some.clear();
  return some;
}

std::vector<Member> ApartFromMajority(const std::vector<Member>& members) {
  std::map<std::string_view, size_t> counts;
  for (const Member& member : members) {
    const std::string& place = Of(member).place();
    if (2 * ++counts[place] > members.size())
      return Select(members, [&](const Member& other) { return Of(other).place() != place; });
  }
  return {};
}

// The surest evidence comes first.
std::vector<Member> FindOddRanks(const std::vector<Member>& members) {
  std::vector<Member> odd = SomeOf(members, std::not_fn(WaitsForPeers));
  const auto outside = [](const Member& member) { return Of(member).waits_outside_runtime(); };
  // Ranks can wait for their peers in native code, straight from a line of the program's.
  if (std::vector<Member> fewer = SomeOf(odd, outside); !fewer.empty()) return fewer;
  if (odd.empty() && absl::c_none_of(members, WaitsForPeers)) odd = SomeOf(members, outside);
  return odd.empty() ? ApartFromMajority(members) : odd;
}

}  // namespace

bool WaitsForPeers(const Member& member) {
  return InRendezvous(member) || Of(member).kind() == v1::Activity::PEERS || IsWaiting(member);
}

bool AnyAtSlowWork(const std::vector<Member>& members) {
  return absl::c_any_of(members, [](const Member& member) {
    if (member.report->has_exit()) return false;
    switch (Of(member).kind()) {
      case v1::Activity::IMPORT:
      case v1::Activity::COMPILE:
        return !IdleInOnePlace(member);
      case v1::Activity::SAVE:
      case v1::Activity::LOAD:
        return Of(member).idle_seconds() < kIdleSeconds;
      default:
        return false;
    }
  });
}

bool AllAtWork(const std::vector<Member>& members) {
  return absl::c_any_of(members, AtWork) && absl::c_all_of(members, [](const Member& member) {
           return Exiting(member) || AtWork(member);
         });
}

bool AwaitedAtWork(const std::vector<Member>& members) {
  return absl::c_any_of(members, AtWork) && absl::c_all_of(members, [](const Member& member) {
           return Exiting(member) || IsWaiting(member) || AtWork(member);
         });
}

bool AwaitedAreProductive(const std::vector<Member>& members) {
  return AllAwaited(members, [](const Member& member) { return Of(member).productive(); });
}

bool AwaitedWaitForStorage(const std::vector<Member>& members) {
  return AllAwaited(members, [](const Member& member) {
    const v1::Activity::Kind kind = Of(member).kind();
    return (kind == v1::Activity::SAVE || kind == v1::Activity::LOAD) && !IdleInOnePlace(member);
  });
}

bool AnyInModel(const std::vector<Member>& members) {
  return absl::c_any_of(members, [](const Member& member) {
    return Of(member).kind() == v1::Activity::MODEL && !IsWaiting(member);
  });
}

Stillness MeasureStillness(const std::vector<Member>& members) {
  constexpr double kNever = std::numeric_limits<double>::infinity();
  double same_stack = kNever;
  double blocked = 0;
  double blocked_and_idle = 0;
  // Those that wait for peers may spin, so they count only if all do.
  double workers_idle = kNever;
  double waiters_idle = kNever;
  for (const Member& member : members) {
    if (Exiting(member)) continue;
    const v1::Activity& activity = Of(member);
    const bool waits = WaitsForPeers(member);
    const double held = waits ? activity.same_stack_seconds() : activity.blocked_seconds();
    same_stack = std::min(same_stack, activity.same_stack_seconds());
    blocked = std::max(blocked, held);
    blocked_and_idle = std::max(blocked_and_idle, std::min(held, activity.idle_seconds()));
    double& idle = waits ? waiters_idle : workers_idle;
    idle = std::min(idle, activity.idle_seconds());
  }
  const double any = std::min(same_stack, blocked);
  return {absl::Seconds(std::min(any, workers_idle < kNever ? workers_idle : waiters_idle)),
          absl::Seconds(std::min(any, blocked_and_idle)), absl::Seconds(any)};
}

std::optional<Verdict> JudgeOddRanks(const std::vector<Member>& members, absl::Duration stalled) {
  const std::vector<Member> active = Select(members, std::not_fn(Exiting));
  const auto moves = [](const Member& member) {
    return Of(member).same_stack_seconds() < kSameStackSeconds;
  };
  if (active.empty() || absl::c_any_of(active, moves)) return std::nullopt;

  const bool left = active.size() < members.size() && absl::c_all_of(active, WaitsForPeers);
  const std::vector<Member> odd = left                 ? Select(members, Exiting)
                                  : active.size() == 1 ? active
                                                       : FindOddRanks(active);
  if (odd.empty()) return std::nullopt;
  const size_t others = left ? active.size() : active.size() - odd.size();
  const char* has = odd.size() == 1 ? "has" : "have";
  const std::string waited = fmt::format("{} {} waited {}", Count(others, "other rank"),
                                         others == 1 ? "has" : "have", Describe(stalled));
  const std::string what =
      left          ? fmt::format("{} left the program; {}", has, waited)
      : others == 0 ? fmt::format("{} made no progress for {}", has, Describe(stalled))
      : absl::c_any_of(active, InRendezvous) && absl::c_none_of(odd, InRendezvous)
          ? fmt::format("{} not joined the group; {}", has, waited)
          : fmt::format("{} stopped elsewhere than the rest; {}", has, waited);
  Verdict verdict(left ? v1::Incident::RANK_LEFT_EARLY : v1::Incident::RANK_STUCK,
                  fmt::format("{} {}.", DescribeAll(odd), what));
  for (const Member& member : odd) verdict.Blame(member);
  if (!left) verdict.replace = odd;
  verdict.compare_stacks = members.size() > 1;
  verdict.incident.set_remedy(left ? "Give every rank the same number of steps." : kRemedy);
  return verdict;
}

void WithholdBlame(v1::Incident& warning) {
  warning.set_kind(v1::Incident::STALL);
  warning.clear_culprits();
  warning.clear_culprit_ranks();
  warning.set_remedy(fmt::format("This looks like slow work, so nobody is blamed. {}", kRemedy));
}

Verdict JudgeStillness(const std::vector<Member>& members, absl::Duration still) {
  if (std::optional<Verdict> verdict = JudgeOddRanks(members, still)) return *std::move(verdict);
  Verdict verdict(v1::Incident::STALL,
                  fmt::format("No rank has moved for {}, and the evidence singles out nobody.",
                              Describe(still)));
  verdict.replace = Select(members, std::not_fn(Exiting));
  verdict.incident.set_remedy(kRemedy);
  return verdict;
}

}  // namespace rollcall::coordinator
