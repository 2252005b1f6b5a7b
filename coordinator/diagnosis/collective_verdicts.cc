#include "coordinator/diagnosis/collective_verdicts.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/status.h"
#include "common/text.h"
#include "coordinator/diagnosis/collectives.h"
#include "coordinator/diagnosis/process_group_verdicts.h"

namespace rollcall::coordinator {
namespace {

std::string Name(const v1::Collective& collective) {
  return fmt::format("{} {}", collective.kind(), collective.number());
}

std::string Signature(const v1::Collective& collective) {
  if (collective.shape().empty()) return collective.kind();
  return fmt::format("{} ({})", collective.kind(), collective.shape());
}

// The furthest collective that some rank is inside, or null.
const v1::Collective* FurthestWait(const std::vector<Member>& members) {
  const v1::Collective* front = nullptr;
  for (const Member& member : members) {
    if (IsWaiting(member) &&
        (front == nullptr || LastCollective(member).number() > front->number())) {
      front = &LastCollective(member);
    }
  }
  return front;
}

// One line for each group of ranks that are at the same place.
std::string Positions(const std::vector<Member>& members) {
  using Place = std::tuple<uint64_t, bool, uint64_t, std::string_view, std::string_view>;
  std::map<Place, std::vector<Member>> groups;
  for (const Member& member : members) {
    const v1::Progress& progress = member.report->progress();
    groups[{LastCollective(member).number(), !IsWaiting(member), progress.step(),
            LastCollective(member).kind(), progress.phase()}]
        .push_back(member);
  }
  std::string text;
  for (const auto& [place, group] : groups) {
    if (text.size() > 2000) return text + "...\n";
    const Member& member = group.front();
    text += fmt::format(
        "{}: {}, phase {}, step {}\n", RanksOf(group),
        LastCollective(member).number() == 0
            ? (member.report->has_state() ? "before any collective" : "seen in no collective")
            : (IsWaiting(member) ? "inside " : "after ") + Name(LastCollective(member)),
        member.report->progress().phase(), member.report->progress().step());
  }
  return text;
}

// The lowest number that ranks gave to collectives that differ, or 0.
uint64_t FirstDisputed(const std::vector<Member>& members) {
  std::map<uint64_t, const v1::Collective*> first_accounts;
  uint64_t disputed = 0;
  for (const Member& member : members) {
    for (const v1::Collective& own : RecentCollectives(member)) {
      const v1::Collective& first = *first_accounts.try_emplace(own.number(), &own).first->second;
      if ((own.kind() != first.kind() || own.shape() != first.shape()) &&
          (disputed == 0 || own.number() < disputed)) {
        disputed = own.number();
      }
    }
  }
  return disputed;
}

Verdict TransportHang(const std::vector<Member>& members, const v1::Collective& front,
                      absl::Duration stalled) {
  std::set<std::string> hosts;
  for (const Member& member : members) hosts.insert(member.task->address.host);
  Verdict verdict(
      v1::Incident::TRANSPORT_HANG,
      fmt::format("The transport hangs: {} has not ended in {}, and waits for no rank to enter it. "
                  "The evidence singles out nobody; the hosts are {}.",
                  Name(front), Describe(stalled), ListInWords({hosts.begin(), hosts.end()})));
  verdict.incident.set_remedy(kTransportRemedy);
  return verdict;
}

Verdict JudgeHoldUp(const std::vector<Member>& members, absl::Duration stalled) {
  const v1::Collective* front = FurthestWait(members);
  const std::vector<Member> stuck = Select(members, [&](const Member& member) {
    return !member.Done() && !IsWaiting(member) &&
           (front == nullptr || LastCollective(member).number() < front->number());
  });
  if (front != nullptr && stuck.empty()) return TransportHang(members, *front, stalled);

  const bool singled_out = stuck.size() < members.size() || members.size() == 1;
  const size_t waiting = Select(members, IsWaiting).size();
  const char* has = stuck.size() == 1 ? "has" : "have";
  std::string summary;
  if (front != nullptr) {
    summary =
        fmt::format("{} {} not entered {}; {} {} waited {}.", DescribeAll(stuck), has, Name(*front),
                    Count(waiting, "other rank"), waiting == 1 ? "has" : "have", Describe(stalled));
  } else if (singled_out) {
    summary =
        fmt::format("{} {} made no progress for {}.", DescribeAll(stuck), has, Describe(stalled));
  } else {
    summary = fmt::format(
        "No rank has made progress for {}, and none is seen in a collective, so the "
        "evidence singles out nobody.",
        Describe(stalled));
  }
  Verdict verdict(singled_out ? v1::Incident::RANK_STUCK : v1::Incident::STALL, summary);
  if (singled_out) {
    for (const Member& member : stuck) verdict.Blame(member);
  }
  verdict.replace = stuck;
  verdict.incident.set_remedy(
      "If this work is meant to take long, declare it as a phase or raise --hang-timeout.");
  return verdict;
}

}  // namespace

std::optional<Verdict> JudgeMismatch(const std::vector<Member>& members) {
  const uint64_t number = FirstDisputed(members);
  if (number == 0) return std::nullopt;
  std::map<std::string, std::vector<Member>> sides;
  for (const Member& member : members) {
    for (const v1::Collective& collective : RecentCollectives(member)) {
      if (collective.number() == number) sides[Signature(collective)].push_back(member);
    }
  }
  std::vector<std::string> accounts;
  bool majority = false;
  for (const auto& [signature, side] : sides) {
    accounts.push_back(fmt::format("{} called {}", DescribeAll(side), signature));
    majority = majority || 2 * side.size() > members.size();
  }
  accounts.resize(std::min<size_t>(accounts.size(), 4));
  Verdict verdict(
      v1::Incident::COLLECTIVE_MISMATCH,
      fmt::format("Ranks disagree on collective {}: {}.{}", number, absl::StrJoin(accounts, "; "),
                  majority ? "" : " No majority singles out a rank."));
  for (const auto& [signature, side] : sides) {
    if (!majority || 2 * side.size() > members.size()) continue;
    for (const Member& member : side) verdict.Blame(member).replace.push_back(member);
  }
  verdict.incident.set_remedy(
      "Every rank must call the same collectives in the same order. "
      "Compare the ranks' arguments, code and branches on the rank.");
  return verdict;
}

std::optional<Verdict> JudgeEarlyLeave(const std::vector<Member>& members) {
  const auto finishing = [](const Member& member) {
    return LastCollective(member).kind() == kFinishCollective;
  };
  const std::vector<Member> waiting = Select(
      members, [&](const Member& member) { return IsWaiting(member) && !finishing(member); });
  const v1::Collective* front = FurthestWait(waiting);
  if (front == nullptr) return std::nullopt;
  const std::vector<Member> gone = Select(members, [&](const Member& member) {
    if (finishing(member)) return LastCollective(member).number() <= front->number();
    return member.Done() && LastCollective(member).number() < front->number();
  });
  if (gone.empty()) return std::nullopt;
  Verdict verdict(v1::Incident::RANK_LEFT_EARLY,
                  fmt::format("{} left after step {}, while {} waited for it in {}.",
                              DescribeAll(gone), gone.front().report->progress().step(),
                              Count(waiting.size(), "other rank"), Name(*front)));
  for (const Member& member : gone) verdict.Blame(member);
  verdict.incident.set_remedy("Give every rank the same number of steps.");
  return verdict;
}

Verdict JudgeStall(const std::vector<Member>& members, absl::Duration stalled) {
  if (std::optional<Verdict> verdict = JudgeProcessGroups(members, stalled))
    return *std::move(verdict);
  std::optional<Verdict> verdict = JudgeEarlyLeave(members);
  if (!verdict) verdict = JudgeMismatch(members);
  if (!verdict) verdict = JudgeHoldUp(members, stalled);
  verdict->incident.set_evidence(Positions(members));
  return *std::move(verdict);
}

}  // namespace rollcall::coordinator
