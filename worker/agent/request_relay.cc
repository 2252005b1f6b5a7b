#include "worker/agent/request_relay.h"

namespace rollcall::agent {

void RequestRelay::OnRequest(Launch launch, const v1::StoreRequest& request) {
  // A rank has one request in flight, so an earlier one that is unanswered was abandoned.
  std::erase_if(entries_, [&](const auto& entry) {
    return entry.second.launch == launch && entry.second.rank_waits;
  });
  entries_[++last_id_] = {launch, request};
}

void RequestRelay::OnReply(const v1::StoreReply& reply) {
  const auto found = entries_.find(reply.id());
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  entry.coordinator_has_it = true;
  if (std::exchange(entry.rank_waits, false)) {
    TellRank tell{.launch = entry.launch};
    *tell.input.mutable_reply() = reply;
    tell.input.mutable_reply()->set_id(entry.request.id());
    effects_.emplace_back(std::move(tell));
  }
  const bool sets = entry.request.has_set() || entry.request.has_publish_nccl_id();
  if (!sets || !reply.error().empty()) entries_.erase(found);
}

void RequestRelay::OnNewConnection() {
  for (auto& [id, entry] : entries_) {
    entry.coordinator_has_it = false;
    entry.sent.reset();
  }
}

void RequestRelay::Flush(Instant now) {
  for (auto& [id, entry] : entries_) {
    if (entry.coordinator_has_it || (entry.sent && now - *entry.sent < absl::Seconds(2))) continue;
    entry.sent = now;
    SendToCoordinator send;
    *send.message.mutable_request() = entry.request;
    send.message.mutable_request()->set_id(id);
    effects_.emplace_back(std::move(send));
  }
}

}  // namespace rollcall::agent
