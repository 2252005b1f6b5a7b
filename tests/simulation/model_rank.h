// Resident ranks as the protocol sees them, over a transport as treacherous as NCCL's: a step that
// overlaps a peer's abort completes, with garbage.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "proto/session.pb.h"

namespace rollcall::simulation {

struct ModelRank;

// What the ranks of one generation share.
struct Ring {
  std::map<uint32_t, std::shared_ptr<ModelRank>> ranks;
  bool restored = false;
  bool aborted = false;
};

struct ModelRank {
  bool alive = true;
  bool frozen = false;
  bool ignores_fence = false;
  // Its host is stalled or cut off.
  bool unreachable = false;

  v1::RankState state;
  v1::RankOrders orders;
  // The generation that it is working in, or 0.
  uint64_t generation_id = 0;
  bool has_key = false;
  uint64_t step = 0;
  uint32_t state_generation = 0;
  bool garbage = false;
  uint64_t page_version = 1;

  // For its agent.
  std::vector<v1::RankMessage> outbox;
  std::string sent_state;

  v1::Progress Progress() const;
};

class Ranks {
 public:
  // `generation_id` is that of the agent's assignment.
  void Tell(const std::shared_ptr<ModelRank>& rank, const v1::RankInput& input,
            uint64_t generation_id);
  // Lets every group take a step. Those that have reached `last_step` finish.
  void Advance(uint64_t last_step);

  const std::string& violation() const { return violation_; }

  // A rule that holds only while no host is cut off or frozen.
  bool survivors_keep_state = false;

 private:
  void Enter(const std::shared_ptr<ModelRank>& rank, uint64_t generation_id);
  void Restore(Ring& ring);
  static void Step(Ring& ring, uint64_t last_step);
  void Require(bool condition, const std::string& rule);

  std::map<uint64_t, Ring> rings_;
  std::string violation_;
};

}  // namespace rollcall::simulation
