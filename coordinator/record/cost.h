// Where the seconds of one incident went.
#pragma once

#include <absl/time/time.h>

#include <string>

#include "proto/rank.pb.h"

namespace rollcall::coordinator {

// Adds to the cost of an incident after which training has just gone on, and gives the sum of its
// parts. `repeated` is how long the lost steps had taken.
double BookCost(v1::Incident& incident, const v1::StartUp& start_up, absl::Duration repeated);

// A sentence that leaves out the parts that took next to no time. Empty until training has gone on.
std::string DescribeCost(const v1::Incident& incident);

}  // namespace rollcall::coordinator
