#include "coordinator/diagnosis/bad_step_verdicts.h"

#include <absl/algorithm/container.h>

#include "common/status.h"
#include "common/text.h"

namespace rollcall::coordinator {
namespace {

constexpr absl::Duration kLeastWait = absl::Seconds(1);
constexpr int kStepsToWait = 2;
constexpr size_t kMostRanksDescribed = 3;

const v1::BadStep& Of(const Member& member) { return member.Observed().bad_step(); }

std::string DescribeOrigin(const std::vector<Member>& origin) {
  const std::string who = ListInWords(origin.size(), [&](size_t i) {
    return fmt::format("{:.20} of {}", Of(origin[i]).device(), origin[i].Describe());
  });
  const v1::BadStep::Sign sign = Of(origin.front()).sign();
  return fmt::format(" It began on {}, {}.", who,
                     sign == v1::BadStep::LOSS       ? "where the loss was not finite"
                     : sign == v1::BadStep::GRADIENT ? "where a gradient was not finite"
                                                     : "and no other rank was touched by it");
}

// What the ranks have traced, if they were taking the step again.
std::string DescribeTraces(const std::vector<Member>& ranks) {
  std::string text;
  for (size_t i = 0; i < std::min(ranks.size(), kMostRanksDescribed); ++i) {
    const v1::BadStep& bad = Of(ranks[i]);
    const uint32_t rank = Number(ranks[i].rank());
    if (!bad.module().empty()) text += fmt::format(" On rank {}, {:.300}.", rank, bad.module());
    if (!bad.samples().empty())
      text += fmt::format(" Rank {} had the samples {:.600}.", rank, bad.samples());
  }
  return text;
}

}  // namespace

bool HeardEnoughOfBadStep(const std::vector<Member>& members, absl::Duration waited) {
  const double step_seconds = members.front().report->progress().step_seconds();
  const uint32_t world_size = members.front().task->assignment.world_size();
  return waited > kLeastWait + kStepsToWait * absl::Seconds(step_seconds) ||
         absl::c_any_of(members, std::mem_fn(&Member::Crashed)) ||
         (members.size() == world_size && absl::c_all_of(members, [](const Member& member) {
            return HasBadStep(member) || member.Done();
          }));
}

uint64_t FirstBadStep(const std::vector<Member>& members) {
  uint64_t step = UINT64_MAX;
  for (const Member& member : Select(members, HasBadStep)) step = std::min(step, Of(member).step());
  return step;
}

Verdict JudgeBadStep(const std::vector<Member>& members) {
  const uint64_t step = FirstBadStep(members);
  const std::vector<Member> first = Select(members, [&](const Member& member) {
    return HasBadStep(member) && Of(member).step() == step;
  });
  v1::BadStep::Sign earliest = v1::BadStep::NONE;
  for (const Member& member : first) earliest = std::max(earliest, Of(member).sign());
  const std::vector<Member> origin =
      Select(first, [&](const Member& member) { return Of(member).sign() == earliest; });
  // A shard that is not finite shows where the sum of all gradients went, and not where it came
  // from.
  const bool is_sharded =
      absl::c_any_of(members.front().task->report->snapshots().held(),
                     [](const auto& held) { return held.snapshot().sharded(); });
  const bool stands_out = members.size() == 1 || (origin.size() < members.size() &&
                                                  (earliest != v1::BadStep::NONE || !is_sharded));
  const std::string where = members.size() == 1 && earliest == v1::BadStep::NONE
                                ? fmt::format(" That was on {:.20} of {}.",
                                              Of(origin.front()).device(), DescribeAll(origin))
                            : stands_out ? DescribeOrigin(origin)
                            : earliest == v1::BadStep::LOSS
                                ? " The loss was not finite on any rank."
                                : " The evidence singles out no rank.";
  Verdict verdict(v1::Incident::BAD_STEP,
                  fmt::format("Step {} has left {:.200} NaN or infinite.{}{}", step,
                              Of(origin.front()).parameter(), where, DescribeTraces(origin)));
  verdict.incident.set_step(step);
  for (const Member& member : stands_out ? origin : std::vector<Member>()) verdict.Blame(member);
  return verdict;
}

}  // namespace rollcall::coordinator
