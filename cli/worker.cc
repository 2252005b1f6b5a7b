#include <unistd.h>

#include "cli/commands.h"
#include "cli/etcd_settings.h"
#include "cli/launch/other_launchers.h"
#include "cli/settings.h"
#include "common/log.h"
#include "common/os/log_queue.h"
#include "common/rpc/certificates.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/agent/command.h"
#include "worker/agent/open_files.h"

namespace rollcall::cli {
namespace {

absl::StatusOr<std::variant<agent::OneRankFor, int>> ParseRankCount(const std::string& text) {
  if (text == "auto") return agent::OneRankFor::kGpuElseCpu;
  if (text == "gpu") return agent::OneRankFor::kGpu;
  if (text == "cpu") return agent::OneRankFor::kCpu;
  const int64_t count = ParseInteger(Trim(text)).value_or(0);
  if (count >= 1 && count <= kMostRanksPerTask) return static_cast<int>(count);
  return BadInput("'{}' is not a whole number from 1 to {}, or auto, gpu or cpu", text,
                  kMostRanksPerTask);
}

agent::OutputOptions ReadOutputOptions(Arguments& arguments) {
  agent::OutputOptions options{
      .log_dir = arguments.Text("log-dir"),
      .shown_ranks = arguments.Read("show-ranks", agent::ParseRankList).value_or(agent::RankList()),
      .shown_local_ranks =
          arguments.Read("local-ranks-filter", agent::ParseRankList).value_or(agent::RankList()),
      .redirects =
          arguments.Read("redirects", agent::ParseStreamChoice).value_or(agent::StreamChoice()),
      .tee = arguments.Read("tee", agent::ParseStreamChoice).value_or(agent::StreamChoice()),
      .debug_rank =
          arguments.Text("debug") == "true" ? 0 : arguments.Integer("debug", 0, INT32_MAX)};
  if (arguments.Has("log-line-prefix-template"))
    options.prefix = arguments.Text("log-line-prefix-template");
  if (arguments.Has("role")) options.role = arguments.Text("role");
  // torchrun's way to keep no logs.
  const bool discarded = options.log_dir == "/dev/null";
  if (discarded) options.log_dir.clear();
  if (arguments.Has("redirects") && arguments.Text("redirects") != "0" && !discarded &&
      options.log_dir.empty() && arguments.Switch("no-record"))
    arguments.Refuse("redirects", "with --no-record, that output would be lost; give --log-dir");
  return options;
}

absl::StatusOr<int> RunWorker(Arguments& arguments) {
  ASSIGN_OR_RETURN(const std::optional<ClusterSpec> spec, ReadSpec(arguments));
  ASSIGN_OR_RETURN(std::optional<TaskName> task, OwnTask(arguments, spec));
  const bool any_task = !task && spec && spec->IsOpen();
  if (any_task) {
    if (const auto rank = arguments.Integer("node-rank", 0, std::ssize(spec->tasks) - 1))
      task = spec->tasks[*rank].name;
  } else if (!task && spec && spec->tasks.size() == 1) {
    task = spec->tasks[0].name;
  } else if (!task) {
    return BadInput(
        "which task is this? Give --task, such as --task worker:0, or a spec with a \"task\"");
  }
  SetLogName(any_task ? OwnHostName() : task->ToString());
  if (task && !task->Trains()) return RunTaskWithoutRanks(*task, arguments.command);
  if (IsLauncher(arguments.command)) {
    return BadInput(
        "'{}' is a launcher, as Rollcall is, and would hide the ranks from it. Give the script's "
        "own command, with --nproc, or use 'rollcall wrap'",
        arguments.command[0]);
  }
  ASSIGN_OR_RETURN(agent::Options options, ReadWorkerOptions(arguments, spec, task));
  options.any_task = any_task;
  RETURN_IF_ERROR(CheckCertificateUse(options.credentials, TlsRole::kClient));
  if (options.protect && (!spec || spec->tasks.size() > 1)) {
    RETURN_IF_ERROR(InContext("the agents of a protected job serve snapshots to each other",
                              CheckCertificateUse(options.credentials, TlsRole::kServer)));
  }
  return agent::Run(std::move(options));
}

}  // namespace

std::vector<Flag> WorkerFlags() {
  return Merge(
      {{"cluster", "FILE", "The cluster spec ($TF_CONFIG)"},
       {"task", "TYPE:INDEX", "This task (the spec's own)"},
       {"coordinator", "HOST:PORT",
        "The coordinator (the spec's, or port 7650 on the first task's host)"},
       {"job", "NAME", "The job's name (default)"},
       {"nnodes", "N", "How many tasks the job has, if it has no spec"},
       {"node-rank", "N", "The task to prefer in such a job, if there is no --task"},
       {"local-addr", "HOST", "How other nodes of such a job reach this one (by the route)"},
       {"nproc", "N|auto|gpu|cpu",
        "Ranks for each task (1 for a SCRIPT; else one for each GPU, or 1)"},
       {"numa-binding", "MODE",
        "Bind each rank near its GPU: node, socket, exclusive or core-complex"},
       {"role", "NAME", "The ranks' ROLE_NAME (default)"},
       {"rdzv-id", "ID", "The ranks' TORCHELASTIC_RUN_ID. 'run' also names the job by it"},
       {"no-record", "", "Leave no record of the run in your state folder"},
       {"log-dir", "DIR", "Keep a log for each rank and generation here"},
       {"show-ranks", "LIST", "Relay the output of these ranks only: all, none, or such as 0,4-7"},
       {"local-ranks-filter", "LIST", "The same, by local rank"},
       {"redirects", "0-3", "Only log standard output (1), standard error (2) or both (3)"},
       {"tee", "0-3", "Relay these streams, whatever --redirects says"},
       {"log-line-prefix-template", "TEXT", "What goes before each line ('[rank ${rank}] ')"},
       {"join-timeout", "D", "How long to wait for a coordinator (10m)"},
       {"protect", "",
        "Keep the progress of an unedited Trainer or Lightning script through faults"},
       {"checkpoint-dir", "DIR",
        "Save a protected job here, and resume from there. Implies --protect"},
       {"checkpoint-every", "D", "How often to save there, or off for only at the end (1m)"},
       {"checkpoint-keep", "N", "How many checkpoints to keep there (3)"},
       {"resume-from", "latest|none|STEP",
        "Accept changed settings, start afresh, or go back to that step"},
       {"preload", "",
        "Keep standbys waiting for restarts, as a protected job does, for any command"},
       {"no-preload", "", "Keep none, and start every rank cold"},
       {"debug", "[RANK]",
        "Give the terminal to rank 0, or to --debug=RANK, and evict nobody for stalling"},
       {"quiet", "", "Log only the agent's warnings and errors"},
       {"log-format", "text|json", "The form of Rollcall's own log lines (text)"}},
      Merge(EtcdFlags(), CredentialFlags()));
}

absl::StatusOr<agent::Options> ReadWorkerOptions(Arguments& arguments,
                                                 const std::optional<ClusterSpec>& spec,
                                                 const std::optional<TaskName>& task) {
  const coordinator::Options defaults;
  agent::Options options{
      .job = JobName(arguments), .task = task, .spec = spec, .command = arguments.command};
  if (options.job.empty()) options.job = defaults.job;
  options.coordinator = arguments.Read("coordinator", ParseHostPort)
                            .value_or(spec ? spec->CoordinatorAddress()
                                           : HostPort{"localhost", kDefaultCoordinatorPort});
  options.local_address = arguments.Read("local-addr", ParseHost).value_or("");
  options.common_flags = FlagWords(WorkerFlags(), arguments,
                                   {{"cluster", ""},
                                    {"task", ""},
                                    {"coordinator", ""},
                                    {"job", ""},
                                    {"nnodes", ""},
                                    {"node-rank", ""},
                                    {"local-addr", ""},
                                    {"quiet", ""},
                                    {"debug", ""}});
  options.nproc = arguments.Read("nproc", ParseRankCount).value_or(options.nproc);
  options.numa_binding = arguments.Read("numa-binding", agent::ParseNumaBinding);
  options.rendezvous_id = arguments.Text("rdzv-id");
  options.output = ReadOutputOptions(arguments);
  options.record = !arguments.Switch("no-record");
  options.join_timeout = arguments.Duration("join-timeout").value_or(defaults.join_timeout);
  options.quiet = arguments.Switch("quiet");
  if (arguments.Switch("preload")) options.preload = agent::Preload::kAlways;
  if (arguments.Switch("no-preload") || options.output.debug_rank)
    options.preload = agent::Preload::kNever;
  options.checkpoints = {
      .path = arguments.Text("checkpoint-dir"),
      .resume_from = arguments.Read("resume-from", ParseResumeFrom).value_or(ResumeFrom()),
      .keep = static_cast<size_t>(
          arguments.Integer("checkpoint-keep", 1, INT32_MAX).value_or(kCheckpointsKept))};
  options.checkpoint_every =
      arguments.Duration("checkpoint-every").value_or(options.checkpoint_every);
  options.protect = arguments.Switch("protect") || !options.checkpoints.path.empty();
  RETURN_IF_ERROR(arguments.status());
  ASSIGN_OR_RETURN(options.credentials, ReadCredentials(arguments));
  ASSIGN_OR_RETURN(options.failover, ReadFailover(arguments, options.job, spec ? &*spec : nullptr,
                                                  options.credentials));
  return options;
}

absl::StatusOr<int> RunTaskWithoutRanks(const TaskName& task,
                                        const std::vector<std::string>& command) {
  if (task.type == "coordinator")
    return BadInput("task {} is served by 'rollcall coordinator'", task.ToString());
  const bool runs = !agent::IsOwnRank(command);
  Log(LogLevel::kInfo,
      fmt::format("{} takes no rank, and nobody waits for it; {}", task.ToString(),
                  runs ? "its command runs once, unsupervised" : "there is nothing to run"));
  if (!runs) return kExitDone;
  FlushLog();
  unsetenv(kTokenVariable);
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  execvp(words[0], words.data());
  return SystemError("run", command[0]);
}

Command WorkerCommand() {
  return {
      {.name = "worker",
       .summary = "Run one task's agent, which starts its ranks",
       .flags = WorkerFlags(),
       .takes_command = true,
       .examples = "rollcall worker --cluster configs/localhost.json --task worker:0\n"
                   "rollcall worker --task worker:1 --coordinator node-a:7650 -- python train.py"},
      RunWorker};
}

}  // namespace rollcall::cli
