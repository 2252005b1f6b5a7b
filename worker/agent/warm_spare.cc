#include "worker/agent/warm_spare.h"

#include <csignal>

#include "common/os/signals.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/agent/command.h"
#include "worker/link/contact.h"

namespace rollcall::agent {
namespace {

// For each rank. The first may only have been killed by mistake, or met a slow file system.
constexpr size_t kMostTries = 2;

}  // namespace

WarmSpare::WarmSpare(size_t count, std::vector<std::string> command, Environment environment)
    : count_(count),
      command_(std::move(command)),
      python_(IsDirectPython(command_) && !SkipsPythonsHooks(command_)),
      environment_(std::move(environment)) {
  // Python then reads from its program's files what to import.
  environment_[kStandbyVariable] = "*";
}

void WarmSpare::Require(const Environment& variables) {
  if (!Overwrite(environment_, variables)) return;
  waiting_.Clear();
  ends_ = 0;
}

void WarmSpare::Advance(Core& core, size_t running) {
  const size_t wanted = count_ - std::min(count_, running);
  // Any other command would not wait, and would run as a second copy of the job.
  const bool waits = python_ || core.spare()->stands_by();
  while (waits && waiting_.size() < wanted && ends_ < kMostTries * count_) {
    if (const absl::Status started = waiting_.Start(command_, environment_); !started.ok()) {
      ++ends_;
      trouble_ = PlainText(Message(started));
    }
  }
  size_t warm = 0;
  for (const std::unique_ptr<RankProcess>& process : waiting_) {
    process->Poll(core);
    if (!process->exit() && (python_ ? process->warm() : process->connected())) ++warm;
  }
  if (warm >= wanted) trouble_.clear();
  v1::SpareReport report;
  report.set_warmth(warm >= wanted              ? v1::SpareReport::WARM
                    : waiting_.size() >= wanted ? v1::SpareReport::WARMING
                                                : v1::SpareReport::COLD);
  report.set_trouble(trouble_);
  core.OnWarmth(report);
}

std::unique_ptr<RankProcess> WarmSpare::Take() {
  ends_ = 0;
  trouble_.clear();
  return waiting_.Take();
}

void WarmSpare::OnKeeperExit(Core& core, pid_t keeper) {
  const std::unique_ptr<RankProcess> process = waiting_.Remove(keeper);
  if (!process) return;
  process->Poll(core);
  ++ends_;
  if (process->exit()) NoteEnd(*process->exit());
}

void WarmSpare::NoteEnd(const v1::RankExit& exit) {
  if (exit.signal() == SIGKILL || exit.signal() == SIGTERM ||
      (exit.signal() == 0 && exit.status() == 0))
    return;
  const std::string_view last_line = Split(Trim(exit.last_output()), '\n').back();
  trouble_ = PlainText(fmt::format("while it was being warmed, its command {}{}{:.400}",
                                   DescribeExit(exit.status(), exit.signal()),
                                   last_line.empty() ? "" : ": ", last_line));
}

}  // namespace rollcall::agent
