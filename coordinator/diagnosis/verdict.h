// The account of a fault, and what it takes to mend it. Functions named Judge make one from the
// evidence, and change nothing.
#pragma once

#include <string>
#include <vector>

#include "coordinator/job.h"

namespace rollcall::coordinator {

inline constexpr const char* kTransportRemedy =
    "Check that the hosts reach each other on any TCP port, and name the right interface in "
    "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME. On GPUs, try NCCL_DEBUG=INFO, NCCL_P2P_DISABLE=1 "
    "and NCCL_IB_DISABLE=1.";

struct Verdict {
  v1::Incident incident;
  // What it takes to get going again, beyond a new generation.
  std::vector<Member> replace;
  std::vector<const Task*> evict;
  // For a stall: every rank's stack is evidence, and not only the culprit's.
  bool compare_stacks = false;

  Verdict(v1::Incident::Kind kind, const std::string& summary);
  // Names a culprit. Call it in rank order.
  Verdict& Blame(const Member& member);
  Verdict& Blame(const Task& task);
};

bool Blames(const v1::Incident& incident, Rank rank);

// Gives the incident the current generation unless it names one, and the job's step unless it is
// about a bad one.
void Stamp(const Job& job, v1::Incident& incident);

// "rank 3", or "ranks 0-2, 5".
std::string RanksOf(const std::vector<Member>& members);

// "a and b", each as Member::Describe gives it.
std::string DescribeAll(const std::vector<Member>& members);

template <typename Predicate>
std::vector<Member> Select(const std::vector<Member>& members, Predicate wanted) {
  std::vector<Member> selected;
  std::copy_if(members.begin(), members.end(), std::back_inserter(selected), wanted);
  return selected;
}

}  // namespace rollcall::coordinator
