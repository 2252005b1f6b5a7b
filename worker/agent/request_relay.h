// Carries ranks' store requests to the coordinator until they are answered, and sets their keys
// again for a coordinator that has been restarted.
#pragma once

#include <map>
#include <optional>

#include "common/clock.h"
#include "worker/agent/effects.h"

namespace rollcall::agent {

class RequestRelay {
 public:
  explicit RequestRelay(Effects& effects) : effects_(effects) {}

  void OnRequest(Launch launch, const v1::StoreRequest& request);
  void OnReply(const v1::StoreReply& reply);
  void OnNewConnection();
  void OnNewGeneration() { entries_.clear(); }

  // Sends what is new, and what has gone unanswered for a while.
  void Flush(Instant now);

 private:
  struct Entry {
    Launch launch;
    // With the id that the rank chose.
    v1::StoreRequest request;
    bool rank_waits = true;
    bool coordinator_has_it = false;
    std::optional<Instant> sent;
  };

  Effects& effects_;
  // By the id that the coordinator sees.
  std::map<uint32_t, Entry> entries_;
  uint32_t last_id_ = 0;
};

}  // namespace rollcall::agent
