#include "worker/agent/rank_process.h"

#include <google/protobuf/util/json_util.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "common/explain/log_reader.h"
#include "common/explain/python_stack.h"
#include "common/random.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/link/contact.h"

namespace rollcall::agent {
namespace {

// A fork server answers within milliseconds once its imports are done.
constexpr absl::Duration kWaitForFork = absl::Minutes(1);

template <size_t N>
std::string TextOf(const std::array<char, N>& field) {
  return PlainText({field.data(), strnlen(field.data(), N)});
}

// Reading the text once here spares the coordinator from doing so for every rank.
void MarkErrorsOfPeers(v1::Raised& raised) {
  const auto of_a_peer = [](const v1::Exception& exception) {
    const auto found = Diagnose(fmt::format("{}: {}\n", exception.type(), exception.message()));
    return found && found->rule->kind == LogRule::Kind::kSymptom;
  };
  raised.set_caused_by_peer(!raised.chain().empty() && of_a_peer(raised.chain(0)));
  while (!raised.caused_by_peer() && raised.chain_size() > 1 && of_a_peer(*raised.chain().rbegin()))
    raised.mutable_chain()->RemoveLast();
}

v1::RankMessage StackMessage(std::string_view text) {
  v1::RankMessage message;
  message.set_stack(PlainText(text));
  return message;
}

v1::Progress ToProto(const Progress& progress, uint64_t version) {
  v1::Progress message;
  message.set_version(version);
  message.set_generation(progress.generation);
  message.set_step(progress.step);
  message.set_phase(TextOf(progress.phase));
  message.set_budget_seconds(progress.budget_seconds);
  message.set_loss(progress.loss);
  message.set_samples_per_second(progress.samples_per_second);
  message.set_compute_seconds(progress.compute_seconds);
  message.set_longest_recent_step_seconds(progress.longest_recent_step_seconds);
  message.set_step_seconds(progress.step_seconds);
  message.set_agreed_step(progress.agreed_step);
  message.set_stop_checks(progress.stop_checks);
  v1::Collectives collectives;
  const uint64_t kept = std::min<uint64_t>(progress.started, Progress::kRingSize);
  for (uint64_t back = kept; back > 0; --back) {
    const uint64_t number = progress.started - back + 1;
    const Progress::Collective& entry = progress.ring[number % Progress::kRingSize];
    v1::Collective& collective = *collectives.add_entries();
    collective.set_number(number);
    collective.set_kind(TextOf(entry.kind));
    collective.set_shape(TextOf(entry.shape));
    collective.set_completed(number <= progress.completed);
  }
  message.set_collectives(collectives.SerializeAsString());
  return message;
}

}  // namespace

v1::RankExit FailureToStart(const absl::Status& error) {
  v1::RankExit exit;
  exit.set_status(127);
  exit.set_last_output(PlainText(Message(error)));
  return exit;
}

absl::StatusOr<std::unique_ptr<RankProcess>> RankProcess::Start(
    Launch launch, const std::vector<std::string>& command, Environment environment,
    const keeper::Label& label, ForkServer* server) {
  auto process = std::make_unique<RankProcess>();
  process->launch_ = launch;
  ASSIGN_OR_RETURN(process->page_, ProgressPage::Create());
  const std::string socket_name = fmt::format("rollcall-{:016x}", RandomId());
  ASSIGN_OR_RETURN(process->listener_, ListenForRank(socket_name));
  environment[kAgentSocketVariable] = socket_name;
  environment[kProgressPageVariable] = process->page_->Path();
  process->command_ = command;
  process->environment_ = std::move(environment);
  process->label_ = label;

  if (server != nullptr) {
    ASSIGN_OR_RETURN(const Fd control, process->OpenControl());
    if (server->Fork(control, socket_name, process->page_->Path()).ok()) {
      process->fork_asked_ = Instant::Now();
      return process;
    }
  }
  RETURN_IF_ERROR(process->SpawnKeeper());
  return process;
}

absl::StatusOr<Fd> RankProcess::OpenControl() {
  ASSIGN_OR_RETURN(auto ends, SocketPair(SOCK_SEQPACKET));
  control_ = std::move(ends.first);
  keeper::Send(control_.get(), label_);
  return std::move(ends.second);
}

absl::Status RankProcess::SpawnKeeper() {
  ASSIGN_OR_RETURN(const Fd control, OpenControl());
  SpawnOptions options{.command = {SiblingProgram("rollcall-keeper")},
                       .environment = environment_,
                       .descriptors = {{keeper::kControlFd, control.get()}},
                       .reads_signals = true};
  options.command.insert(options.command.end(), command_.begin(), command_.end());
  ASSIGN_OR_RETURN(keeper_, Spawn(options));
  return absl::OkStatus();
}

void RankProcess::AwaitFork(bool in_any_case) {
  if (!fork_asked_) return;
  const std::optional<keeper::Packet> answer = keeper::Receive(control_.get());
  if (!answer && !in_any_case) return;
  fork_asked_.reset();
  if (const auto* forked = answer ? std::get_if<keeper::Forked>(&*answer) : nullptr) {
    keeper_ = forked->keeper;
  } else {
    start_error_ = SpawnKeeper();
  }
}

pid_t RankProcess::keeper() {
  AwaitFork(false);
  return keeper_;
}

void RankProcess::Watch(std::vector<pollfd>& fds) const {
  if (ended_) return;
  fds.push_back({control_.get(), POLLIN, 0});
  if (socket_.valid()) {
    fds.push_back(
        {socket_.get(), static_cast<int16_t>(POLLIN | (unsent_.empty() ? 0 : POLLOUT)), 0});
  }
  fds.push_back({listener_.get(), POLLIN, 0});
}

void RankProcess::Poll(Core& core) {
  if (ended_) return;
  if (fork_asked_) AwaitFork(Instant::Now() - *fork_asked_ > kWaitForFork);
  if (fork_asked_) return;
  if (!start_error_.ok()) {
    ended_ = true;
    return core.OnRankExit(launch_, exit_.emplace(FailureToStart(start_error_)));
  }
  // A rank says what a figure means before it writes the figure, so the page is read first.
  ReadPage(core);
  ReadMessages(core);
  Accept(core);
  ReadStack(core);
  Flush();
  ReadKeeper(core);
}

void RankProcess::Accept(Core& core) {
  Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  ucred peer{};
  socklen_t size = sizeof peer;
  // The socket's name is visible to every user of the machine.
  if (!socket.valid() || getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
      peer.uid != geteuid()) {
    return;
  }
  // A script may start several interpreters. The newest is the rank, until one shows that it is.
  if (socket_.valid() && (resident_ || stepped_)) return;
  socket_ = std::move(socket);
  received_.Clear();
  if (std::exchange(watched_, false)) {
    // What the last interpreter observed says nothing about this one.
    v1::RankMessage nothing;
    nothing.mutable_observations();
    core.OnRankMessage(launch_, nothing);
  }
  meter_.NoteProgress(core.now());
  if (peer.pid > 0) core.OnRankPid(launch_, pid_ = peer.pid);
}

void RankProcess::ReadMessages(Core& core) {
  std::array<char, 65536> block;
  // A rank that talks without pause must not starve the heartbeat.
  for (int reads = 0; reads < 64 && socket_.valid(); ++reads) {
    const ssize_t size = read(socket_.get(), block.data(), block.size());
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (size <= 0 || received_.size() > kMaxRankMessageBytes) {
      socket_.Reset();
      received_.Clear();
      unsent_.clear();
      return;
    }
    received_.Append(std::string_view(block.data(), size));
    while (const std::optional<std::string> line = received_.Next()) {
      OnLine(core, *line);
    }
  }
}

void RankProcess::OnLine(Core& core, const std::string& line) {
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  v1::RankMessage message;
  if (!JsonStringToMessage(line, &message, options).ok()) return;
  resident_ = resident_ || message.has_state();
  stands_by_ = stands_by_ || message.state().stands_by();
  warm_ = warm_ || message.warm();
  watched_ = watched_ || message.has_greeting();
  if (message.has_imports()) imports_ = message.imports();
  if (message.has_needs_cold_start()) needs_cold_start_ = message.needs_cold_start();
  if (message.has_stack_sample()) meter_.NoteStack(FoldStack(message.stack_sample()), core.now());
  if (message.observations().has_raised())
    MarkErrorsOfPeers(*message.mutable_observations()->mutable_raised());
  core.OnRankMessage(launch_, message);
}

void RankProcess::AskStack(Core& core) {
  if (!socket_.valid() || !watched_) {
    return core.OnRankMessage(
        launch_,
        StackMessage("no stack: the process is neither Python 3.8 or later nor resident\n"));
  }
  if (!stack_reader_) stack_reader_.emplace(pid_, core.now());
}

void RankProcess::ReadStack(Core& core) {
  if (!stack_reader_) return;
  meter_.NoteSignal();
  const std::optional<std::string> stack = stack_reader_->Poll(core.now(), meter_.stack());
  if (!stack) return;
  stack_reader_.reset();
  if (!stack->empty()) core.OnRankMessage(launch_, StackMessage(*stack));
}

void RankProcess::Wake(Core& core, Launch launch, const Environment& variables,
                       const keeper::Label& label) {
  launch_ = launch;
  woken_ = true;
  if (pid_ != 0) core.OnRankPid(launch_, pid_);
  meter_.NoteProgress(core.now());
  Relabel(label);
  v1::RankInput input;
  input.mutable_launch()->mutable_variables()->insert(variables.begin(), variables.end());
  Tell(input);
}

void RankProcess::ReadPage(Core& core) {
  if (const auto reading = page_->Read()) {
    // A resident rank's step begins as that of the state that it was given.
    stepped_ = resident_ ? reading->progress.step_seconds > 0 : reading->progress.step > 0;
    if (std::exchange(page_version_, reading->version) != reading->version)
      meter_.NoteProgress(core.now());
    core.OnRankProgress(launch_, ToProto(reading->progress, reading->version));
  }
}

void RankProcess::ReadKeeper(Core& core) {
  while (const std::optional<keeper::Packet> message = keeper::Receive(control_.get())) {
    if (const auto* started = std::get_if<keeper::Started>(&*message)) {
      command_pid_ = started->pid;
      if (pid_ == 0) core.OnRankPid(launch_, pid_ = started->pid);
    } else if (const auto* end = std::get_if<keeper::Ended>(&*message)) {
      // Messages and progress may have arrived since the last read.
      ReadMessages(core);
      ReadPage(core);
      v1::RankExit& exit = exit_.emplace();
      exit.set_status(end->status);
      exit.set_signal(end->signal);
      exit.set_out_of_memory(end->out_of_memory);
      exit.set_last_output(PlainText(end->last_output));
      exit.set_log_path(PlainText(label_.log_path.empty() ? label_.record_path : label_.log_path));
      core.OnRankExit(launch_, exit);
      ended_ = true;
    } else {
      return;
    }
  }
}

void RankProcess::Inspect(Core& core) {
  if (ended_ || pid_ == 0) return;
  const char state = InspectProcess(pid_).value_or(ProcessInfo{.state = 'Z'}).state;
  core.OnRankProcess(launch_, state == 'T'   ? v1::RankReport::FROZEN
                              : state == 't' ? v1::RankReport::DEBUGGED
                                             : v1::RankReport::RUNNING);
  // A rank that is thawed gets as long to move as if it had just made progress.
  if (state == 'T' || state == 't') meter_.NoteProgress(core.now());
  if (!watched_) return;
  // If the interpreter is the command itself, nothing goes on, and its keeper will tell of the
  // exit.
  core.OnRankActivity(launch_, state == 'Z' ? std::nullopt : meter_.Measure(pid_, core.now()),
                      state == 'Z' && pid_ != command_pid_);
}

void RankProcess::OnKeeperExit(Core& core) {
  Poll(core);
  if (std::exchange(ended_, true)) return;
  v1::RankExit exit;
  exit.set_signal(SIGKILL);
  exit.set_last_output("(its rollcall-keeper process was killed, which takes the rank with it)");
  core.OnRankExit(launch_, exit);
}

void RankProcess::Tell(const v1::RankInput& input) {
  if (!socket_.valid() && !input.has_launch()) return;
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string line;
  INVARIANT(MessageToJsonString(input, &line, options).ok());
  unsent_ += line + "\n";
  Flush();
  // Only a rank that has been frozen through thousands of orders gets here.
  if (unsent_.size() > 2 * kMaxRankMessageBytes) Signal(SIGKILL);
}

void RankProcess::Flush() {
  if (unsent_.empty() || !socket_.valid()) return;
  const ssize_t sent = send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (sent > 0) unsent_.erase(0, sent);
}

void RankProcess::Signal(int signal) {
  // A rank that is to end must not wait for the server's imports.
  AwaitFork(signal != SIGUSR1 && signal != SIGUSR2);
  keeper::Send(control_.get(), keeper::SendSignal{signal});
  // Whoever froze the rank may have frozen its keeper too.
  if (signal == SIGKILL && keeper_ != 0) kill(keeper_, SIGCONT);
}

void RankProcess::Relabel(const keeper::Label& label) {
  label_ = label;
  keeper::Send(control_.get(), label);
}

}  // namespace rollcall::agent
