#include "coordinator/diagnosis/hang_limit.h"

#include <absl/algorithm/container.h>

#include <cmath>
#include <set>

#include "coordinator/diagnosis/activity.h"

namespace rollcall::coordinator {
namespace {

constexpr absl::Duration kLeastLimit = absl::Minutes(1);
constexpr int kStartUpsInLimit = 2;
constexpr int kPausesInLimit = 10;
// A job that has paused at so many lines is not restarted for a pause any more.
constexpr int kMostPlaces = 64;
constexpr double kMostSeconds = 1e9;

uint32_t WholeSeconds(double seconds) {
  return seconds > 0 ? static_cast<uint32_t>(std::ceil(std::min(seconds, kMostSeconds))) : 0;
}

// The lines of the ranks that the others wait for, or of all if every rank waits.
std::set<std::string> PlacesOf(const std::vector<Member>& members) {
  const bool all_wait = absl::c_all_of(members, WaitsForPeers);
  std::set<std::string> places;
  for (const Member& member : members) {
    const std::string& place = member.report->activity().place();
    if (!place.empty() && (all_wait || !WaitsForPeers(member))) places.insert(place);
  }
  return places;
}

}  // namespace

void LearnPace(const std::vector<Member>& members, v1::HangRecord& record) {
  double start_up = 0;
  double pause = 0;
  for (const Member& member : members) {
    start_up = std::max(start_up, member.Observed().start_up().total_seconds());
    // A Python rank gives half of its longest pause as its longest step.
    pause = std::max(pause, 2 * member.report->progress().longest_recent_step_seconds());
  }
  record.set_start_up_seconds(std::max(record.start_up_seconds(), WholeSeconds(start_up)));
  record.set_pause_seconds(std::max(record.pause_seconds(), WholeSeconds(pause)));
}

absl::Duration HangLimit(const Job& job, const std::vector<Member>& members) {
  const bool has_recent_safe_step = job.snapshots.safe && job.snapshots.overdue.empty();
  if (job.options.hang_timeout || !job.kind.takes_snapshots || !has_recent_safe_step)
    return absl::InfiniteDuration();
  absl::Duration limit =
      std::max({kLeastLimit, kStartUpsInLimit * absl::Seconds(job.hangs.start_up_seconds()),
                kPausesInLimit * absl::Seconds(job.hangs.pause_seconds())});
  for (const Member& member : members) {
    if (member.Observed().group_timeout_raised()) return absl::InfiniteDuration();
    if (!member.Done())
      limit = std::max(limit, absl::Seconds(member.report->progress().budget_seconds()));
  }
  return limit;
}

bool HasPausedHereBefore(const Job& job, const std::vector<Member>& members) {
  const v1::HangRecord& record = job.hangs;
  // The step covers a pause that moves through several lines, or whose line cannot be seen.
  if (record.places_size() >= kMostPlaces || job.steps.latest == record.step()) return true;
  return absl::c_any_of(PlacesOf(members), [&](const std::string& place) {
    return absl::c_linear_search(record.places(), place);
  });
}

void RememberPause(const Job& job, const std::vector<Member>& members, v1::HangRecord& record) {
  record.set_step(job.steps.latest);
  for (const std::string& place : PlacesOf(members)) {
    if (record.places_size() < kMostPlaces) record.add_places(place);
  }
}

}  // namespace rollcall::coordinator
