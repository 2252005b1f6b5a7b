#include "worker/agent/standby.h"

#include <absl/algorithm/container.h>
#include <absl/strings/str_join.h>

#include <set>

#include "common/log.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/agent/command.h"
#include "worker/link/contact.h"

namespace rollcall::agent {
namespace {

// How long a rank that reports no steps has the cores to itself, before standbys start.
constexpr absl::Duration kHeadStart = absl::Seconds(10);
// After a restart the ranks also have them while they take the lost steps again.
constexpr absl::Duration kTimeToCatchUp = absl::Seconds(1);
// Python loads Rollcall's hook within a fraction of this. On a busy machine that may take any time.
constexpr double kCpuSecondsToGreet = 2;

// The page can show a step before the agent has read what the rank said ahead of it.
bool HasStepped(const RankProcess* rank) { return rank->stepped() && rank->has_spoken(); }

}  // namespace

Standbys::Standbys(Preload mode, size_t count, std::vector<std::string> command,
                   std::vector<int> cpus)
    : mode_(mode),
      count_(count),
      command_(std::move(command)),
      cpus_(std::move(cpus)),
      python_(mode != Preload::kNever && IsDirectPython(command_)) {}

void Standbys::Warn(const std::string& why) {
  if (!std::exchange(program_.warned, true))
    Log(LogLevel::kWarning, "the command is not preloaded and restarts cold, because " + why);
}

void Standbys::GiveUp(const std::string& why) {
  program_.starts_cold = true;
  program_.server.reset();
  waiting_.Clear();
  Warn(why);
}

void Standbys::Require(const Environment& variables) {
  if (!Overwrite(environment_, variables)) return;
  waiting_.Clear();
  program_ = {};
}

void Standbys::OnStart(const Environment& environment, Instant now) {
  environment_ = environment;
  started_at_ = clock_.Read(now);
  stepped_at_.reset();
  filled_ = false;
  program_.is_learning = program_.imports.empty();
}

void Standbys::Advance(Core& core, const std::vector<const RankProcess*>& ranks, Instant now) {
  if (mode_ == Preload::kNever || program_.starts_cold) return;
  for (const std::unique_ptr<RankProcess>& standby : waiting_) {
    if (python_) standby->Poll(core);
  }
  for (const RankProcess* rank : ranks) Review(*rank);
  if (program_.starts_cold) return;
  now = clock_.Read(now);
  if (ranks.size() < count_ || (mode_ == Preload::kIfProtected && !core.protects())) return;
  if (!stepped_at_ && absl::c_all_of(ranks, HasStepped)) stepped_at_ = now;
  if (!stepped_at_ && now - started_at_ < kHeadStart) return;
  if (python_ && ranks.back()->watched()) return AdvancePython(ranks, now);
  if (mode_ == Preload::kAlways && !filled_) AdvanceCommand(*ranks.back());
}

void Standbys::Review(const RankProcess& rank) {
  if (!python_ || program_.starts_cold) return;
  if (!rank.needs_cold_start().empty())
    return GiveUp(PlainText(rank.needs_cold_start().substr(0, 500)));
  // Preloading must not be what uses up the job's restarts.
  if (rank.woken() && rank.exit() && rank.exit()->signal() == 0 && !rank.watched()) {
    GiveUp("a standby has failed before its program began");
  }
}

void Standbys::AdvanceCommand(const RankProcess& rank) {
  if (rank.stands_by()) {
    // A wrapper would run ahead of time too, and could pass on another rank's variables.
    const std::vector<std::string> running = CommandOf(rank.pid());
    if (running == command_) return Fill(1);
    if (!running.empty()) GiveUp("a wrapper starts the program");
    return;
  }
  // A resident program may still be on its way to the call.
  if (!python_) return Warn("it does not start Python directly, and has not called Job::StandBy");
  // An interpreter that skips the hook would run the program at once, as a second copy. One that is
  // woken in the middle of its imports greets only when they have ended.
  const double cpu_seconds = InspectProcess(rank.pid()).value_or(ProcessInfo()).cpu_seconds;
  if (program_.imports.empty() && !rank.woken() &&
      (SkipsPythonsHooks(command_) || cpu_seconds > kCpuSecondsToGreet)) {
    GiveUp("Python did not load Rollcall's hook, as with -I, -E or -S, or before 3.8");
  }
}

void Standbys::AdvancePython(const std::vector<const RankProcess*>& ranks, Instant now) {
  // A rank tells of its imports at its first step, and before that if its start-up is slow.
  if (program_.is_learning && (stepped_at_ || program_.imports.empty())) {
    if (const absl::Status learned = LearnImports(ranks); !learned.ok())
      return GiveUp(Message(learned));
  }
  if (program_.imports.empty() || filled_) return;
  if (!program_.is_learning && (!stepped_at_ || now - *stepped_at_ < kTimeToCatchUp) &&
      program_.server) {
    return;
  }
  if (!program_.server && program_.servers_left > 0) {
    --program_.servers_left;
    absl::StatusOr<std::unique_ptr<ForkServer>> server =
        ForkServer::Start(command_, MakeEnvironment(), cpus_);
    if (!server.ok()) return GiveUp(Message(server.status()));
    program_.server = *std::move(server);
  }
  Fill(count_);
}

absl::Status Standbys::LearnImports(const std::vector<const RankProcess*>& ranks) {
  std::set<std::string_view> lines;
  for (const RankProcess* rank : ranks) lines.insert(rank->imports());
  if (lines.contains("")) return absl::OkStatus();
  program_.is_learning = !stepped_at_;
  std::string imports = absl::StrJoin(lines, "\n", absl::StreamFormatter());
  if (imports == program_.imports) return absl::OkStatus();
  waiting_.Clear();
  filled_ = false;
  program_ = {.imports = std::move(imports), .is_learning = program_.is_learning};
  ASSIGN_OR_RETURN(program_.imports_file, MakeMemoryFile("rollcall-imports"));
  return WriteAll(program_.imports_file.get(), program_.imports, "the list of imports");
}

Environment Standbys::MakeEnvironment() const {
  Environment environment = environment_;
  environment[kStandbyVariable] = program_.imports.empty() ? "1" : PathOf(program_.imports_file);
  return environment;
}

void Standbys::Fill(size_t count) {
  filled_ = true;
  while (waiting_.size() < count) {
    const absl::Status started = waiting_.Start(command_, MakeEnvironment(), program_.server.get());
    if (!started.ok()) return GiveUp(Message(started));
  }
}

std::unique_ptr<RankProcess> Standbys::Take() {
  if (waiting_.size() == 0 && program_.server) Fill(1);
  filled_ = false;
  return waiting_.Take();
}

bool Standbys::Keeps(pid_t child) const {
  return (program_.server && program_.server->pid() == child) || waiting_.Keeps(child);
}

void Standbys::OnChildExit(pid_t child) {
  if (program_.server && program_.server->pid() == child) {
    const ForkServer::Refusal refusal = std::exchange(program_.server, nullptr)->OnExit();
    if (refusal.needs_cold_start) return GiveUp(refusal.why);
    if (refusal.why.empty()) return;
    program_.servers_left = 0;
    Log(LogLevel::kInfo, "each rank gets a waiting interpreter of its own, because " + refusal.why);
  } else if (waiting_.Remove(child) && !program_.server) {
    Log(LogLevel::kWarning, "a standby has ended, so the next start is cold");
  }
}

}  // namespace rollcall::agent
