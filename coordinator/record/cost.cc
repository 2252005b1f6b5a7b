#include "coordinator/record/cost.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "common/clock.h"

namespace rollcall::coordinator {

double BookCost(v1::Incident& incident, const v1::StartUp& start_up, absl::Duration repeated) {
  v1::Incident::Cost& cost = *incident.mutable_cost();
  const bool is_first_recovery = cost.set_up_seconds() + cost.start_seconds() == 0;
  if (is_first_recovery) {
    cost.set_detection_seconds(
        std::max(cost.detection_seconds(), incident.interrupted_time() - incident.time()));
  }
  const double stopped = std::max(0.0, incident.restored_time() - incident.interrupted_time());
  // The ranks have timed the last parts, and what is left is the start.
  double left = stopped;
  const auto take = [&](double seconds) {
    const double taken = seconds > 0 ? std::min(seconds, left) : 0;
    left -= taken;
    return taken;
  };
  cost.set_first_step_seconds(cost.first_step_seconds() + take(start_up.first_step_seconds()));
  cost.set_restore_seconds(cost.restore_seconds() + take(start_up.restore_seconds()));
  cost.set_set_up_seconds(cost.set_up_seconds() + take(start_up.set_up_seconds()));
  cost.set_start_seconds(cost.start_seconds() + left);
  cost.set_replay_seconds(cost.replay_seconds() + absl::ToDoubleSeconds(repeated));
  return cost.detection_seconds() + cost.start_seconds() + cost.set_up_seconds() +
         cost.restore_seconds() + cost.first_step_seconds() + cost.replay_seconds();
}

std::string DescribeCost(const v1::Incident& incident) {
  if (incident.restored_time() == 0) return "";
  constexpr double kLeastSeconds = 0.001;
  const v1::Incident::Cost& cost = incident.cost();
  std::vector<std::string> parts;
  for (const auto& [name, seconds] : {std::pair("detection", cost.detection_seconds()),
                                      {"start", cost.start_seconds()},
                                      {"set-up", cost.set_up_seconds()},
                                      {"restore", cost.restore_seconds()},
                                      {"first step", cost.first_step_seconds()},
                                      {"steps taken again", cost.replay_seconds()}}) {
    if (seconds >= kLeastSeconds)
      parts.push_back(fmt::format("{} {}", name, Describe(absl::Seconds(seconds))));
  }
  if (incident.seconds_lost() == 0)
    return parts.empty() ? "" : fmt::format("Until training went on: {}.", fmt::join(parts, ", "));
  return fmt::format("It cost {}{}{}.", Describe(absl::Seconds(incident.seconds_lost())),
                     parts.empty() ? "" : ": ", fmt::join(parts, ", "));
}

}  // namespace rollcall::coordinator
