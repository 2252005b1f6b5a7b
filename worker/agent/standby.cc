#include "worker/agent/standby.h"

#include <sys/wait.h>

#include <algorithm>

#include "common/log.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/agent/command.h"

namespace rollcall::agent {
namespace {

// For a program that reports no steps.
constexpr absl::Duration kHeadStart = absl::Seconds(10);

}  // namespace

Standbys::Standbys(size_t count, std::vector<std::string> command)
    : count_(count), command_(std::move(command)) {
  if (count_ > 0 && !IsDirectPython(command_)) GiveUp("it does not start Python directly");
}

Standbys::~Standbys() {
  for (std::unique_ptr<RankProcess>& process : waiting_) {
    const pid_t keeper = process->keeper();
    process.reset();
    waitpid(keeper, nullptr, 0);
  }
}

void Standbys::GiveUp(const std::string& why) {
  if (std::exchange(count_, 0) == 0) return;
  Log(LogLevel::kWarning,
      fmt::format("--preload: the command cannot be preloaded, so it starts cold: {}", why));
}

void Standbys::OnStart(const Environment& environment, Instant now) {
  environment_ = environment;
  due_since_ = now;
}

void Standbys::Advance(const RankProcess& rank, Instant now) {
  if (count_ == 0 || !due_since_ || (!rank.stepped() && now - *due_since_ < kHeadStart)) return;
  // An interpreter that skips the hook would run the program at once, as a second copy.
  if (!rank.frameworks())
    return GiveUp("Python did not load Rollcall's hook, as with -I, -E or -S, or before 3.8");
  if (rank.frameworks()->empty()) return;
  due_since_.reset();
  Environment environment = environment_;
  environment["ROLLCALL_STANDBY"] = Join(*rank.frameworks(), ",");
  while (waiting_.size() < count_) {
    auto process = RankProcess::Start(Launch{}, command_, environment, {.prefix = "[preload] "});
    if (!process.ok()) return GiveUp(Message(process.status()));
    waiting_.push_back(*std::move(process));
  }
}

std::unique_ptr<RankProcess> Standbys::Take() {
  if (waiting_.empty()) return nullptr;
  std::unique_ptr<RankProcess> process = std::move(waiting_.back());
  waiting_.pop_back();
  return process;
}

bool Standbys::Keeps(pid_t keeper) const {
  return std::any_of(waiting_.begin(), waiting_.end(),
                     [&](const auto& process) { return process->keeper() == keeper; });
}

void Standbys::OnKeeperExit(pid_t keeper) {
  if (std::erase_if(waiting_, [&](const auto& process) { return process->keeper() == keeper; }) >
      0) {
    Log(LogLevel::kWarning,
        "--preload: a waiting interpreter has ended, so the next start is cold");
  }
}

}  // namespace rollcall::agent
