// rollcall-keeper COMMAND...: stands between an agent and one rank. It relays the rank's output,
// says how the rank ended, and kills the rank and all its descendants when the rank or the agent
// goes. Being a process of its own, it can do so even if the agent is frozen or killed.

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "common/clock.h"
#include "common/os/affinity.h"
#include "common/os/process.h"
#include "common/os/signals.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/keeper/protocol.h"
#include "worker/keeper/rank_output.h"

namespace rollcall::keeper {
namespace {

constexpr size_t kMostBoundProcesses = 1024;
// How many processes the kernel has killed for memory, in any control group.
int64_t OutOfMemoryKills() {
  const std::string counters = ReadFile("/proc/vmstat", 1 << 20).value_or("");
  for (const std::string_view line : Split(counters, '\n')) {
    if (line.starts_with("oom_kill ")) return ParseInteger(line.substr(9)).value_or(0);
  }
  return 0;
}

// Gives the child that the command names its standard streams, and returns its pid.
absl::StatusOr<pid_t> Adopt(const SpawnOptions& options) {
  const auto pid = static_cast<pid_t>(ParseInteger(options.command.back()).value_or(0));
  if (InspectProcess(pid).value_or(ProcessInfo()).parent != getpid())
    return BadInput("{} is no child of this keeper", options.command.back());
  std::vector<int> streams;
  streams.reserve(options.descriptors.size());
  for (const auto& [number, fd] : options.descriptors) streams.push_back(fd);
  RETURN_IF_ERROR(SendWithDescriptors(Fd(kAdoptedFd).get(), "streams", streams));
  return pid;
}

class Keeper {
 public:
  explicit Keeper(SignalReader signals) : signals_(std::move(signals)) {}

  void Run(const std::vector<std::string>& command) {
    Obey();
    Ended end;
    if (const absl::Status started = Start(command); started.ok()) {
      end = Keep();
    } else {
      end = {.status = absl::IsNotFound(started) ? 127 : 126, .last_output = Message(started)};
    }
    if (foreground_ > 0) tcsetpgrp(STDIN_FILENO, foreground_);
    Send(kControlFd, end);
    // A slow reader is waited for as long as the agent lives.
    output_.Finish([this] {
      Obey();
      return !orphaned_;
    });
  }

 private:
  absl::Status Start(const std::vector<std::string>& command) {
    SpawnOptions options{
        .command = command, .environment = CurrentEnvironment(), .parent_death_signal = SIGKILL};
    if (terminal_) {
      // The rank inherits this. Ctrl-Z would stop it alone, with no shell to resume it.
      std::signal(SIGTSTP, SIG_IGN);
      ASSIGN_OR_RETURN(rank_, Spawn(options));
      foreground_ = tcgetpgrp(STDIN_FILENO);
      // SIGTTIN has stopped the rank if it read from the terminal before it had the foreground.
      if (foreground_ > 0 && tcsetpgrp(STDIN_FILENO, rank_) == 0) kill(-rank_, SIGCONT);
    } else {
      ASSIGN_OR_RETURN(const Fd input, OpenFile("/dev/null", O_RDONLY));
      ASSIGN_OR_RETURN(const Fd output, output_.Open(STDOUT_FILENO));
      ASSIGN_OR_RETURN(const Fd error, output_.Open(STDERR_FILENO));
      options.descriptors = {{0, input.get()}, {1, output.get()}, {2, error.get()}};
      ASSIGN_OR_RETURN(rank_, command[0] == kAdoptFlag ? Adopt(options) : Spawn(options));
    }
    Send(kControlFd, Started{rank_});
    for (const int signal : std::exchange(early_signals_, {})) Deliver(signal);
    return absl::OkStatus();
  }

  Ended Keep() {
    // The counter is the whole machine's, so only a kill in the last second or two is the rank's.
    std::array<int64_t, 2> memory_kills = {memory_kills_at_start_, memory_kills_at_start_};
    Instant counted = Instant::Now();
    std::optional<int> status;
    while (!(status = Reap())) {
      if (Instant::Now() - counted > absl::Seconds(1)) {
        memory_kills = {memory_kills[1], OutOfMemoryKills()};
        counted = Instant::Now();
      }
      Wait();
      Obey();
      output_.Relay();
    }
    rank_ = 0;
    KillDescendants();
    while (output_.Relay()) {
    }

    Ended end{.last_output = output_.LastOutput()};
    if (WIFSIGNALED(*status)) end.signal = WTERMSIG(*status);
    if (WIFEXITED(*status)) end.status = WEXITSTATUS(*status);
    // A shell reports its child's SIGKILL as 137.
    const bool killed = end.signal == SIGKILL || end.status == 128 + SIGKILL;
    end.out_of_memory = killed && OutOfMemoryKills() > memory_kills[0];
    return end;
  }

  void Wait() {
    std::array<pollfd, 4> fds = {{{orphaned_ ? -1 : kControlFd, POLLIN, 0},
                                  {signals_.fd(), POLLIN, 0},
                                  {output_.SourceOf(STDOUT_FILENO), POLLIN, 0},
                                  {output_.SourceOf(STDERR_FILENO), POLLIN, 0}}};
    poll(fds.data(), fds.size(), output_.Holding() ? 50 : 1000);
    while (signals_.Next()) {
    }
  }

  // Returns the rank's wait status once it has ended.
  std::optional<int> Reap() const {
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (pid == rank_) return status;
    }
    return std::nullopt;
  }

  // Each killed child leaves its own children to this process, so this reaches them all.
  static void KillDescendants() {
    while (waitpid(-1, nullptr, WNOHANG) >= 0) {
      const std::vector<pid_t> children = OwnChildren();
      for (const pid_t child : children) kill(child, SIGKILL);
      for (const pid_t child : children) waitpid(child, nullptr, 0);
    }
  }

  void Obey() {
    while (!orphaned_) {
      const std::optional<Packet> message = Receive(kControlFd);
      if (!message) return;
      if (const auto* label = std::get_if<Label>(&*message)) {
        Relabel(*label);
      } else if (const auto* signal = std::get_if<SendSignal>(&*message)) {
        Deliver(signal->signal);
      } else {
        orphaned_ = true;
        Deliver(SIGKILL);
      }
    }
  }

  void Deliver(int signal) {
    if (rank_ == 0) return early_signals_.push_back(signal);
    // A signal to end goes to the rank's process group, so that it reaches a program that a shell
    // started. SIGUSR1 and SIGUSR2 go to the rank alone, since they would kill its helpers.
    const bool to_group = signal != SIGUSR1 && signal != SIGUSR2;
    if (!to_group || kill(-rank_, signal) != 0 || signal == SIGKILL) kill(rank_, signal);
    // A frozen process acts on no other signal until it is thawed.
    if (to_group) kill(-rank_, SIGCONT);
  }

  void Relabel(const Label& label) {
    terminal_ = label.terminal;
    output_.Relabel(label);
    if (!label.cpus.empty()) {
      // A rank that is yet to start inherits this, and one that was preloaded needs its own.
      BindToCpus(getpid(), label.cpus);
      for (const pid_t pid : DescendantsOf(getpid(), kMostBoundProcesses))
        BindToCpus(pid, label.cpus);
    }
  }

  SignalReader signals_;
  const int64_t memory_kills_at_start_ = OutOfMemoryKills();
  pid_t rank_ = 0;
  // The process group that had the terminal before the rank.
  pid_t foreground_ = 0;
  std::vector<int> early_signals_;
  // The agent has gone.
  bool orphaned_ = false;
  // The rank is to have the terminal, as for a debugger.
  bool terminal_ = false;
  RankOutput output_;
};

}  // namespace
}  // namespace rollcall::keeper

int main(int argc, char** argv) {
  using namespace rollcall;  // NOLINT(google-build-using-namespace)
  if (argc < 2 || fcntl(keeper::kControlFd, F_SETFD, FD_CLOEXEC) != 0) {
    fmt::print(stderr, "rollcall-keeper is started by 'rollcall worker', not by hand\n");
    return kExitBadInput;
  }
  // Signals that are sent to all of a job's processes are for the agent and the rank to act on.
  auto signals = SignalReader::Open({SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2, SIGTTOU});
  if (!signals.ok()) return kExitFailed;
  BecomeSubreaper();
  keeper::Keeper(*std::move(signals)).Run({argv + 1, argv + argc});
  return kExitDone;
}
