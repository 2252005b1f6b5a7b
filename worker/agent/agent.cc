#include "worker/agent/agent.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <map>

#include "common/digest.h"
#include "common/os/file_limit.h"
#include "common/os/ports.h"
#include "common/os/service_manager.h"
#include "common/random.h"
#include "common/rpc/job_registry.h"
#include "common/rpc/token.h"
#include "common/spec/scheduler.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/agent/command.h"
#include "worker/agent/connection.h"
#include "worker/agent/health_monitor.h"
#include "worker/agent/introduction.h"
#include "worker/agent/kept_sources.h"
#include "worker/agent/open_files.h"
#include "worker/agent/rank_environment.h"
#include "worker/agent/rank_plan.h"
#include "worker/agent/rank_process.h"
#include "worker/agent/run_record.h"
#include "worker/agent/standby.h"
#include "worker/agent/warm_spare.h"
#include "worker/link/contact.h"
#include "worker/snapshot/service.h"

namespace rollcall::agent {
namespace {

constexpr absl::Duration kInspectEvery = absl::Milliseconds(250);
// How long the ranks' last output may wait for a slow reader.
constexpr absl::Duration kOutputGrace = absl::Seconds(30);

class Agent {
 public:
  Agent(const Options& options, CoreOptions core_options, Environment environment,
        const RankPlan& plan, v1::RecordedCommand command, SignalReader signals)
      : options_(options),
        rank_count_(core_options.rank_count),
        numbering_(plan.numbering),
        environment_(std::move(environment)),
        cpus_(plan.cpus),
        record_(std::move(command)),
        signals_(std::move(signals)),
        snapshots_(core_options.snapshots.port, options.credentials, options.checkpoints),
        core_(std::move(core_options), Instant::Now()),
        connection_(Connection::Start(options.coordinator, options.failover, options.credentials,
                                      options.spec ? options.spec->tasks.size() : 0)),
        standbys_(options.preload, rank_count_, options.command,
                  cpus_.empty() ? std::vector<int>() : cpus_.front()),
        warm_spare_(rank_count_, options.command, environment_),
        health_(plan.watched_gpus) {
    if (!IsOwnRank(options.command)) Apply(RenewPorts());
  }

  int Run() {
    health_.Start(core_);
    for (ServiceManager manager; !exit_status_; manager.Tick()) {
      Wait();
      Gather();
      if (options_.record) record_.Tick(core_.assignment(), Instant::Now());
      for (Effects effects = core_.Advance(); Effect & effect : effects) {
        std::visit([this](auto& specific) { Apply(specific); }, effect);
      }
    }
    connection_.reset();
    const Instant start = Instant::Now();
    for (AwakeClock clock(start);
         !processes_.empty() && clock.Read(Instant::Now()) - start < kOutputGrace;) {
      Wait();
      while (const std::optional<Signal> signal = signals_.Next()) {
        if (signal->number == SIGINT) return *exit_status_;
      }
      Reap();
    }
    record_.Flush();
    return *exit_status_;
  }

 private:
  void Wait() {
    std::vector<pollfd> fds = {{signals_.fd(), POLLIN, 0}};
    if (connection_) {
      fds.insert(fds.end(), {{connection_->fd(), POLLIN, 0}, {snapshots_.fd(), POLLIN, 0}});
      health_.Watch(fds);
    }
    for (const auto& [launch, process] : processes_) process->Watch(fds);
    poll(fds.data(), fds.size(), static_cast<int>(absl::ToInt64Milliseconds(Core::kTick)));
  }

  void Gather() {
    const Instant now = Instant::Now();
    core_.SetTime(now);
    const bool inspect = now - inspected_ > kInspectEvery;
    if (inspect) inspected_ = now;
    std::vector<const RankProcess*> ranks;
    for (const auto& [launch, process] : processes_) {
      process->Poll(core_);
      if (inspect) process->Inspect(core_);
      if (core_.IsCurrent(launch)) ranks.push_back(process.get());
      if (launch == newest_ && inspect && process->stands_by() &&
          CommandOf(process->pid()) == options_.command)
        core_.NoteStandsBy();
    }
    standbys_.Advance(core_, ranks, now);
    std::erase_if(processes_, [](const auto& entry) { return entry.second->failed_to_start(); });
    health_.Poll(core_);
    if (core_.spare() != nullptr) {
      PrepareFor(core_.spare()->seed(), core_.spare()->version());
      warm_spare_.Advance(core_, processes_.size() + standbys_.size());
    }
    while (const std::optional<Signal> signal = signals_.Next()) {
      if (signal->number == SIGCHLD) {
        Reap();
      } else {
        core_.OnSignal(*signal);
      }
    }
    for (const snapshot::Done& done : snapshots_.TakeDone()) core_.OnSnapshotDone(done);
    core_.OnSavedBytes(snapshots_.saved_bytes());
    for (const Connection::Event& event : connection_->TakeEvents()) {
      switch (event.kind) {
        case Connection::Event::Kind::kOpened:
          core_.OnConnected(event.leader);
          break;
        case Connection::Event::Kind::kMessage:
          core_.OnMessage(event.message);
          break;
        case Connection::Event::Kind::kClosed:
          core_.OnDisconnected(event.why);
          break;
        case Connection::Event::Kind::kBadToken:
          core_.OnBadToken(event.why);
          break;
      }
    }
  }

  // Gives the variables that Python reads before it can wait for a launch. Discards the waiting
  // processes that were started with other values.
  Environment PrepareFor(uint64_t seed, const v1::ProgramVersion& version) {
    if (std::exchange(version_, version.first_generation()) != version.first_generation()) {
      absl::StatusOr<KeptSources> fresh = KeptSources::Create();
      if (!fresh.ok()) Log(LogLevel::kWarning, Message(fresh.status()));
      kept_sources_ = std::move(fresh);
    }
    Environment variables = VersionVariables(version);
    variables[kHashSeedVariable] = HashSeedFor(seed, environment_);
    variables[kKeptSourcesVariable] = kept_sources_.ok() ? kept_sources_->Path() : "";
    variables[kCompiledCodeVariable] = compiled_code_.ok() ? PathOf(*compiled_code_) : "";
    standbys_.Require(variables);
    warm_spare_.Require(variables);
    return variables;
  }

  void Reap() {
    bool orphans = false;
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (health_.Keeps(pid)) health_.OnExit(core_, status);
      const auto found = FindKeeper(pid);
      standbys_.OnChildExit(pid);
      warm_spare_.OnKeeperExit(core_, pid);
      orphans = orphans || found == processes_.end() || status != 0;
      if (found == processes_.end()) continue;
      found->second->OnKeeperExit(core_);
      if (core_.IsCurrent(found->first)) standbys_.Review(*found->second);
      processes_.erase(found);
    }
    if (!orphans) return;
    // A keeper was killed, and what it kept has fallen to this process.
    for (const pid_t child : OwnChildren()) {
      if (FindKeeper(child) == processes_.end() && !standbys_.Keeps(child) &&
          !warm_spare_.Keeps(child) && !health_.Keeps(child))
        kill(child, SIGKILL);
    }
  }

  std::map<Launch, std::unique_ptr<RankProcess>>::iterator FindKeeper(pid_t pid) {
    return std::find_if(processes_.begin(), processes_.end(),
                        [&](const auto& entry) { return entry.second->keeper() == pid; });
  }

  RankProcess* Find(Launch launch) {
    const auto found = processes_.find(launch);
    return found == processes_.end() ? nullptr : found->second.get();
  }

  keeper::Label LabelFor(const v1::Place& place) const {
    keeper::Label label = agent::LabelFor(options_.output, place, record_.folder());
    if (!cpus_.empty()) label.cpus = cpus_.at(place.local_rank());
    return label;
  }

  // PyTorch writes it only if a function with @record fails. It lets everyone read the traceback,
  // so the file goes to a private folder unless the user has named one.
  std::string ErrorFileFor(const v1::Place& place) const {
    const std::string& log_dir = options_.output.log_dir;
    const absl::StatusOr<std::string> folder = log_dir.empty() ? RuntimeFolder() : log_dir;
    if (!folder.ok()) return "";
    return fmt::format("{}/rank-{}.generation-{}.{:016x}.error.json", *folder, place.rank(),
                       place.generation(), core_.assignment().generation().id());
  }

  void Apply(SendToCoordinator& send) { connection_->Send(std::move(send.message)); }

  void Apply(const StartRank& start) {
    Environment variables = GenerationVariables(core_.assignment(), core_.roster(), start.place,
                                                rank_count_, numbering_);
    variables["TORCHELASTIC_ERROR_FILE"] = ErrorFileFor(start.place);
    if (!options_.rendezvous_id.empty()) variables["TORCHELASTIC_RUN_ID"] = options_.rendezvous_id;
    if (variables.contains("ROLE_NAME")) variables["ROLE_NAME"] = options_.output.role;
    const v1::Assignment& assignment = core_.assignment();
    variables.merge(PrepareFor(assignment.seed(), assignment.version()));
    if (start.place.generation() > std::max(version_, 1U) && kept_sources_.ok()) {
      kept_sources_->WarnOfChanges(
          options_.command, std::max(assignment.run_started(), assignment.version().since()));
    }
    Environment environment = variables;
    environment.insert(environment_.begin(), environment_.end());
    newest_ = start.launch;
    standbys_.OnStart(environment, Instant::Now());
    std::unique_ptr<RankProcess> warm = warm_spare_.Take();
    if (warm || (warm = standbys_.Take())) {
      warm->Wake(core_, start.launch, variables, LabelFor(start.place));
      processes_[start.launch] = std::move(warm);
      return;
    }
    auto process = RankProcess::Start(start.launch, options_.command, std::move(environment),
                                      LabelFor(start.place));
    if (process.ok()) {
      processes_[start.launch] = *std::move(process);
      return;
    }
    core_.OnRankExit(start.launch, FailureToStart(process.status()));
  }

  void Apply(const MoveRank& move) {
    if (RankProcess* process = Find(move.launch)) process->Relabel(LabelFor(move.place));
  }
  void Apply(const TellRank& tell) {
    if (RankProcess* process = Find(tell.launch)) process->Tell(tell.input);
  }
  void Apply(const SignalRank& signal) {
    if (RankProcess* process = Find(signal.launch)) process->Signal(signal.signal);
  }
  void Apply(const AskStack& ask) {
    if (RankProcess* process = Find(ask.launch)) process->AskStack(core_);
  }

  void Apply(RenewPorts /*renew*/) {
    const bool first = offered_.empty();
    in_use_ = std::exchange(offered_, {});
    std::vector<int> ports;
    while (ports.size() < kSharedPorts + rank_count_) {
      absl::StatusOr<ReservedPort> reserved = ReservePort();
      if (!reserved.ok()) return Log(LogLevel::kWarning, Message(reserved.status()));
      ports.push_back(offered_.emplace_back(*std::move(reserved)).port);
    }
    // TensorFlow's first server gets the spec's port, which may be the only one that is open.
    const TaskSpec* own =
        options_.spec && !options_.spec->IsOpen() ? options_.spec->Find(*options_.task) : nullptr;
    if (first && own != nullptr && own->address.port != options_.coordinator.port &&
        TryPort("0.0.0.0", own->address.port).ok()) {
      ports[kSharedPorts] = own->address.port;
    }
    core_.OfferPorts(std::move(ports));
  }

  void Apply(snapshot::Operation& operation) { snapshots_.Run(std::move(operation)); }

  void Apply(const Say& say) const {
    if (options_.quiet && say.level == LogLevel::kInfo) return;
    const std::string id = say.closing ? record_.WrittenId() : "";
    Log(say.level,
        say.message + (id.empty() ? "" : " To read the ranks' output: rollcall logs --run " + id));
  }
  void Apply(const Exit& exit) { exit_status_ = exit.status; }

  const Options& options_;
  const size_t rank_count_;
  const LocalNumbering numbering_;
  const Environment environment_;
  const std::vector<std::vector<int>> cpus_;
  RunRecord record_;
  SignalReader signals_;
  absl::StatusOr<KeptSources> kept_sources_ = KeptSources::Create();
  // The ProgramVersion.first_generation that they are of.
  uint32_t version_ = 0;
  absl::StatusOr<Fd> compiled_code_ = MakeMemoryFile("rollcall-compiled");
  snapshot::Service snapshots_;
  Core core_;
  std::unique_ptr<Connection> connection_;
  // Until their keepers have been reaped.
  std::map<Launch, std::unique_ptr<RankProcess>> processes_;
  Standbys standbys_;
  WarmSpare warm_spare_;
  HealthMonitor health_;
  Launch newest_{};
  std::vector<ReservedPort> in_use_;
  std::vector<ReservedPort> offered_;
  Instant inspected_;
  std::optional<int> exit_status_;
};

absl::StatusOr<std::string> PrepareLogFolder(const std::string& folder) {
  const absl::Status status = MakeWritableFolder(folder);
  if (!status.ok()) return BadInput("--log-dir: {}", Message(status));
  std::error_code ignored;
  return std::filesystem::canonical(folder, ignored).string();
}

absl::Status MakeRoomForRanks(size_t count) {
  return RequireOpenFiles(OpenFilesFor(count),
                          fmt::format("an agent with {} needs", Count(count, "rank")));
}

}  // namespace

absl::StatusOr<int> Run(Options options) {
  // Counting the GPUs, which may raise the number of ranks, takes descriptors too.
  const int* given = std::get_if<int>(&options.nproc);
  RETURN_IF_ERROR(MakeRoomForRanks(given != nullptr ? *given : 1));
  ASSIGN_OR_RETURN(SignalReader signals,
                   SignalReader::Open({SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGCHLD}));
  BecomeSubreaper();
  if (std::string& folder = options.output.log_dir; !folder.empty()) {
    ASSIGN_OR_RETURN(folder, PrepareLogFolder(folder));
  }
  const v1::Program program = DescribeProgram(options);
  const v1::RecordedCommand recorded = DescribeForRecord(options);
  if (options.command.empty()) options.command = {"rollcall-train"};
  // Our own programs need not be on the PATH.
  if (const std::string sibling = SiblingProgram(options.command[0]);
      options.command[0].starts_with("rollcall-") && access(sibling.c_str(), X_OK) == 0) {
    options.command[0] = sibling;
  }

  ASSIGN_OR_RETURN(const RankPlan plan, PlanRanks(options));
  RETURN_IF_ERROR(MakeRoomForRanks(plan.count));
  Environment environment = BaseEnvironment(CurrentEnvironment(), plan.count_on_host);
  if (!plan.gpus.empty()) environment["CUDA_VISIBLE_DEVICES"] = plan.gpus;

  CoreOptions core{
      .job = options.job,
      .task = options.task ? options.task->ToString() : "",
      .incarnation = Incarnation{RandomId()},
      .command_digest = Sha256().Add(ShellWords(options.command)).Hex(),
      .host = PlainText(OwnHostName()),
      .pid = getpid(),
      .machine = plan.machine,
      .program = program,
      .coordinator = options.failover ? "the address in etcd" : options.coordinator.ToString(),
      .rank_count = plan.count,
      .resident = IsOwnRank(options.command),
      .join_timeout = options.join_timeout};
  if (options.spec && options.spec->IsOpen()) {
    ASSIGN_OR_RETURN(core.node, LocateNode(options, signals));
  } else if (options.spec) {
    core.spec_digest = options.spec->Digest();
    core.spec_lines = options.spec->Lines();
  }
  if (options.preload != Preload::kNever)
    environment[kPreloadVariable] = options.preload == Preload::kAlways ? "always" : "if protected";
  ReservedPort snapshot_port{};
  if (!core.resident) {
    ASSIGN_OR_RETURN(snapshot_port, ReservePort());
    core.snapshots = {.port = snapshot_port.port, .asked = options.protect};
    if (options.protect) environment[kProtectVariable] = "1";
  }
  options.checkpoints.scheduler_key =
      SchedulerKey(CurrentEnvironment(), options.job,
                   core.command_digest + options.checkpoints.resume_from.ToString());
  AddCheckpointVariables(options.checkpoints, environment);
  if (!core.resident && !options.checkpoints.path.empty()) {
    const absl::Status status = MakeWritableFolder(options.checkpoints.path);
    if (!status.ok()) return BadInput("--checkpoint-dir: {}", Message(status));
    core.snapshots.folder = options.checkpoints.path;
    core.snapshots.save_every = options.checkpoint_every;
  }
  return Agent(options, std::move(core), std::move(environment), plan, recorded, std::move(signals))
      .Run();
}

}  // namespace rollcall::agent
