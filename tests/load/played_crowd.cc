#include <deque>

#include "common/status.h"
#include "tests/load/crowd.h"
#include "tests/load/played_agent.h"
#include "worker/agent/core/timing.h"

namespace rollcall::load {
namespace {

constexpr absl::Duration kStepTime = absl::Milliseconds(100);
constexpr absl::Duration kProbePause = absl::Milliseconds(5);
constexpr absl::Duration kHelloPause = absl::Seconds(1);

class PlayedCrowd : public Crowd {
 public:
  explicit PlayedCrowd(const CrowdOptions& options)
      : Crowd(options),
        first_spare_(options.agents - options.spares),
        alive_(first_spare_),
        due_(options.agents, Never()) {
    for (uint32_t i = 0; i < options.agents; ++i) {
      const auto send = [this, i](const v1::AgentMessage& message, bool urgent) {
        Send(i, message, urgent);
      };
      hosts_.push_back(
          {PlayedAgent(i, options.ranks, training_, send), agent::Redial(i, options.agents)});
      hosts_.back().agent.ShowGpuHealth();
      if (options.protect) hosts_.back().agent.Protect();
    }
  }

  absl::StatusOr<absl::Duration> Obey(const std::string& command, size_t number) override {
    if (command == "join") return Regroup([&](size_t i) { streams().Open(i); });
    if (command == "barrier") return Barrier();
    if (command == "probe") return LongestWait(absl::Seconds(number));
    if (command == "regroup") {
      return Regroup([&](size_t i) {
        if (InGroup(i)) i == 0 ? hosts_[i].agent.KillRanks(1) : hosts_[i].agent.LosePeer();
      });
    }
    // The group takes a last step, and then waits.
    ++training_.step;
    moving_ = false;
    if (command == "stick") {
      training_.stuck_rank = number;
      return Regroup([](size_t) {});
    }
    if ((command != "lose" && command != "mute") || number >= alive_ || number < options().spares)
      return BadInput("cannot '{} {}'", command, number);
    alive_ -= number;
    const bool spares_were_called = std::exchange(spares_called_, true);
    return Regroup([&](size_t i) {
      if (command == "mute" || (i >= first_spare_ && !spares_were_called)) return;
      Alive(i) ? hosts_[i].agent.LosePeer() : streams().Close(i);
    });
  }

 private:
  struct Host {
    PlayedAgent agent;
    agent::Redial redial;
    bool open = false;
  };

  static Instant Never() { return Instant() + absl::InfiniteDuration(); }

  bool Alive(size_t i) const { return i < alive_ || i >= first_spare_; }
  bool InGroup(size_t i) const { return i < alive_ || (i >= first_spare_ && spares_called_); }

  // Counts the time until every agent has a new assignment, and then lets training go on.
  absl::StatusOr<absl::Duration> Regroup(const std::function<void(size_t)>& begin) {
    ASSIGN_OR_RETURN(const absl::Duration took, Time(begin, [&](size_t i) {
                       return !InGroup(i) || hosts_[i].agent.assigned();
                     }));
    training_ = {.step = training_.step + 1};
    RETURN_IF_ERROR(TimeAll(&PlayedAgent::Restore, std::mem_fn(&PlayedAgent::restored)).status());
    moving_ = true;
    // After this the coordinator has nothing left to read.
    if (!options().protect) RETURN_IF_ERROR(Barrier().status());
    return took;
  }

  absl::StatusOr<absl::Duration> LongestWait(absl::Duration time) {
    absl::Duration longest;
    for (const Instant start = Instant::Now(); Instant::Now() - start < time;) {
      const Instant asked = Instant::Now();
      hosts_[0].agent.Probe();
      RETURN_IF_ERROR(RunUntil([&] { return !hosts_[0].agent.probing(); }));
      longest = std::max(longest, Instant::Now() - asked);
      RETURN_IF_ERROR(RunUntil([&] { return Instant::Now() - asked > kProbePause; }));
    }
    return longest;
  }

  absl::StatusOr<absl::Duration> Barrier() {
    const uint32_t passed = hosts_[0].agent.directive().barriers_passed();
    return TimeAll(&PlayedAgent::EnterBarrier, [&](const PlayedAgent& agent) {
      return agent.directive().barriers_passed() > passed;
    });
  }

  absl::StatusOr<absl::Duration> TimeAll(void (PlayedAgent::*begin)(),
                                         const std::function<bool(const PlayedAgent&)>& arrived) {
    return Time(
        [&](size_t i) {
          if (InGroup(i)) (hosts_[i].agent.*begin)();
        },
        [&](size_t i) { return !InGroup(i) || arrived(hosts_[i].agent); });
  }

  absl::Duration Interval(size_t i) const {
    return absl::Seconds(hosts_[i].agent.directive().heartbeat_seconds());
  }

  void Send(size_t i, const v1::AgentMessage& message, bool urgent) {
    streams().Send(i, message);
    if (message.has_hello()) due_[i] = Instant::Now() + kHelloPause;
    if (message.has_report())
      due_[i] = Instant::Now() + agent::HeartbeatPause(Interval(i), urgent, random_);
  }

  void OnOpened(size_t i) override {
    hosts_[i].open = true;
    hosts_[i].agent.Speak();
  }

  void OnMessage(size_t i, const v1::CoordinatorMessage& message) override {
    if (!Alive(i)) return;
    const bool admitted = hosts_[i].agent.admitted();
    hosts_[i].agent.OnMessage(message);
    if (admitted || !message.has_directive()) return;
    hosts_[i].redial.OnDirective(Interval(i));
    due_[i] = Instant::Now() + Interval(i) * random_.Uniform();
  }

  void OnClosed(size_t i) override {
    hosts_[i].open = false;
    hosts_[i].agent.OnDisconnected();
    due_[i] = Instant::Now() + hosts_[i].redial.NextPause();
  }

  void Tick(Instant now) override {
    if (moving_ && now - stepped_ >= kStepTime) {
      ++training_.step;
      stepped_ = now;
      for (size_t i = 0; options().protect && i < hosts_.size(); ++i) {
        if (InGroup(i)) hosts_[i].agent.TakeSnapshot();
      }
    }
    for (size_t i = 0; i < hosts_.size(); ++i) {
      if (now < due_[i] || !Alive(i)) continue;
      due_[i] = Never();
      hosts_[i].open ? hosts_[i].agent.Speak() : streams().Open(i);
    }
  }

  Training training_;
  bool moving_ = false;
  Instant stepped_;
  std::deque<Host> hosts_;
  // The agents from `alive_` up to the spares have been lost. The first loss calls every spare.
  const size_t first_spare_;
  size_t alive_;
  bool spares_called_ = false;
  // When each next speaks, or dials.
  std::vector<Instant> due_;
  SeededRandom random_{1};
};

}  // namespace

std::unique_ptr<Crowd> MakePlayedCrowd(const CrowdOptions& options) {
  return std::make_unique<PlayedCrowd>(options);
}

}  // namespace rollcall::load
