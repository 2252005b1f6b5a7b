#include "tests/coordinator/scripted_job.h"

#include "common/status.h"

namespace rollcall::coordinator {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);

Time At(int64_t ticks) { return {Instant() + ticks * kTick, absl::ToDoubleSeconds(ticks * kTick)}; }

}  // namespace

ScriptedJob::ScriptedJob(uint32_t tasks, Options options) : options_(std::move(options)) {
  for (uint32_t i = 0; i < tasks; ++i) {
    options_.spec.tasks.push_back({{"worker", static_cast<int>(i)}, {fmt::format("h{}", i), 1}});
    const auto send = [this, i](const v1::AgentMessage& message, bool /*urgent*/) {
      if (hosts_[i].connection && !hosts_[i].muted)
        in_flight_.emplace_back(*hosts_[i].connection, message);
    };
    hosts_.push_back({load::PlayedAgent(i, kRanks, training_, send)});
  }
  RestartCoordinator(false);
  for (uint32_t i = 0; i < tasks; ++i) Connect(i);
  Run(kTick);
}

void ScriptedJob::Advance() {
  const Effects effects = core_->Advance();
  if (effects.record) *saved_.emplace().mutable_record() = *effects.record;
  for (const auto& [connection, message] : effects.send) {
    Host& host = hosts_[owners_[static_cast<size_t>(connection)]];
    if (host.connection == connection && !host.muted) host.agent.OnMessage(message);
  }
}

void ScriptedJob::Settle() {
  for (Advance(); !in_flight_.empty(); Advance()) {
    core_->OnMessage(in_flight_.front().first, in_flight_.front().second);
    in_flight_.pop_front();
  }
}

void ScriptedJob::Run(absl::Duration time) {
  const int64_t interval = job().heartbeat_interval / kTick;
  for (const int64_t end = ticks_ + time / kTick; ticks_ < end;) {
    core_->SetTime(At(++ticks_));
    training_.step += moving_ ? 1 : 0;
    for (size_t i = ticks_ % interval; i < hosts_.size(); i += interval) agent(i).Speak();
    Settle();
    for (Host& host : hosts_) {
      if (!host.agent.assigned()) continue;
      moving_ = true;
      training_.stuck_rank.reset();
      host.agent.Restore();
    }
    Settle();
  }
}

void ScriptedJob::Halt() {
  ++training_.step;
  moving_ = false;
}

void ScriptedJob::Connect(size_t agent) {
  hosts_[agent].connection = ConnectionId{owners_.size()};
  owners_.push_back(agent);
  hosts_[agent].agent.Speak();
}

void ScriptedJob::Disconnect(size_t agent) {
  if (const auto connection = std::exchange(hosts_[agent].connection, std::nullopt))
    core_->OnDisconnected(*connection);
  hosts_[agent].agent.OnDisconnected();
}

void ScriptedJob::RestartCoordinator(bool keep_record) {
  for (size_t i = 0; i < hosts_.size(); ++i) Disconnect(i);
  in_flight_.clear();
  if (!keep_record) saved_.reset();
  core_ = std::make_unique<Core>(options_, saved_, ticks_, At(ticks_));
}

}  // namespace rollcall::coordinator
