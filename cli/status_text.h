// A job's status and events, for people.
#pragma once

#include <string>

#include "common/clock.h"
#include "proto/status.pb.h"

namespace rollcall::cli {

// Standard output is a terminal, and NO_COLOR is not set.
bool UseColour();

// A sentence, a table of ranks and the last incidents. In a large job the table has the outliers.
std::string DescribeStatus(const v1::JobStatus& status, bool colour);

// `in_full` gives the evidence and the remedy even if it is closed.
std::string DescribeIncident(const v1::Incident& incident, bool in_full, bool colour);

std::string DescribeEvent(const v1::Event& event, bool colour);

}  // namespace rollcall::cli
