#include "cli/commands.h"
#include "cli/etcd_settings.h"
#include "cli/settings.h"
#include "common/log.h"
#include "common/rpc/token.h"
#include "common/status.h"
#include "common/text.h"

namespace rollcall::cli {

std::vector<Flag> CoordinatorFlags() {
  return Merge(
      {{"cluster", "FILE", "The cluster spec ($TF_CONFIG)"},
       {"job", "NAME", "The job's name, which its workers must share (default)"},
       {"nnodes", "N", "How many tasks the job has, if it has no spec"},
       {"coordinator", "HOST:PORT",
        "The coordinator (the spec's, or port 7650 on the first task's host)"},
       {"listen", "HOST:PORT",
        "Where the coordinator listens (the spec's coordinator, or port 7650)"},
       {"state-dir", "DIR",
        "Keep the history that a restarted coordinator needs here, on a local disk"},
       {"run-id", "N", "Serve only this launch, and tell agents of any other that theirs is over"},
       {"max-restarts", "N",
        "Restarts in all (resident or protected: 10 since the last new step; else 0)"},
       {"min-tasks", "N", "Go on with as few tasks as this (all)"},
       {"spares", "N", "Keep the last N tasks out of the group, to take the place of others (0)"},
       {"advertise", "HOST:PORT", "With --etcd: where agents reach this coordinator (by the spec)"},
       {"lease", "D",
        "With --etcd: how long a leader may be silent before another is elected (3s)"},
       {"join-timeout", "D", "How long to wait for a task or a coordinator (10m)"},
       {"last-call", "D",
        "How long a job with --min-tasks or --spares waits for the rest at its start (30s)"},
       {"heartbeat-timeout", "D",
        "Silence after which a task is suspect (5s, or 2ms for each task)"},
       {"hang-timeout", "D", "Stall after which to act (resident or protected: learned; else off)"},
       {"startup-timeout", "D", "The same for a start-up, an import or a compile (10m, or off)"},
       {"stop-timeout", "D", "How long ranks have to stop before they are killed (30s)"},
       {"allow-inexact", "", "Go on although a replay shows that a protected job lost some state"},
       {"on-bad-step", "stop|skip|ignore",
        "What a protected job does about a step that makes its weights NaN (stop)"},
       {"restart-wait", "D",
        "How long a job whose new code failed waits for another restart (10m)"},
       {"on-incident", "COMMAND", "A shell command that reads each incident, and the end, as JSON"},
       {"on-incident-timeout", "D", "How long that command may run (30s)"},
       {"no-record", "", "Leave no record of the run in your state folder"},
       {"http", "HOST:PORT", "Where the page and /metrics are served (localhost:7651)"},
       {"log-format", "text|json", "The form of Rollcall's own log lines (text)"}},
      Merge(EtcdFlags(), CredentialFlags()));
}

absl::StatusOr<coordinator::ServeOptions> ReadCoordinatorOptions(Arguments& arguments,
                                                                 const ClusterSpec& spec) {
  coordinator::ServeOptions options{.listen = arguments.Read("listen", ParseHostPort),
                                    .http = arguments.Read("http", ParseHostPort),
                                    .state_dir = arguments.Text("state-dir"),
                                    .record = !arguments.Switch("no-record"),
                                    .on_incident = arguments.Text("on-incident")};
  options.on_incident_timeout =
      arguments.Duration("on-incident-timeout").value_or(options.on_incident_timeout);
  coordinator::Options& core = options.core;
  core.spec = spec;
  if (const std::string job = JobName(arguments); !job.empty()) core.job = job;
  if (const auto run = arguments.Integer("run-id", 1, INT64_MAX))
    core.run = static_cast<RunId>(*run);
  core.max_restarts = arguments.Integer("max-restarts", 0, INT32_MAX);
  const int64_t tasks = std::ssize(spec.tasks);
  core.min_tasks = arguments.Integer("min-tasks", 1, tasks);
  core.spares = static_cast<int>(arguments.Integer("spares", 0, INT32_MAX).value_or(0));
  if (core.spares > tasks - core.min_tasks.value_or(1)) {
    arguments.Refuse(
        "spares",
        fmt::format("spares are among the job's {}, and would leave {}; start more tasks",
                    Count(tasks, "task"),
                    core.min_tasks ? fmt::format("fewer than the {} that it needs", *core.min_tasks)
                                   : "none to train"));
  }
  options.lease = arguments.Duration("lease").value_or(options.lease);
  if (options.lease < absl::Seconds(2) || options.lease > absl::Hours(1))
    arguments.Refuse("lease", "it lasts from 2s, which is the least that etcd grants, to 1h");
  if (arguments.Has("lease") && !arguments.Has("etcd"))
    arguments.Refuse("lease", "only a leader that --etcd elects has one");
  if (!spec.other_coordinators.empty() && !arguments.Has("etcd"))
    return BadInput(
        "the spec has more than one coordinator; give --etcd, which elects one of them");
  core.join_timeout = arguments.Duration("join-timeout").value_or(core.join_timeout);
  core.last_call = arguments.Duration("last-call").value_or(core.last_call);
  core.heartbeat_timeout = arguments.Duration("heartbeat-timeout");
  core.hang_timeout = arguments.Duration("hang-timeout");
  core.startup_timeout = arguments.Duration("startup-timeout");
  core.stop_timeout = arguments.Duration("stop-timeout").value_or(core.stop_timeout);
  core.allow_inexact = arguments.Switch("allow-inexact");
  if (const auto choice = arguments.Choice("on-bad-step", {"stop", "skip", "ignore"})) {
    using coordinator::OnBadStep;
    core.on_bad_step = choice == "stop"   ? OnBadStep::kStop
                       : choice == "skip" ? OnBadStep::kSkip
                                          : OnBadStep::kIgnore;
  }
  core.restart_wait = arguments.Duration("restart-wait").value_or(core.restart_wait);
  if (core.heartbeat_timeout == absl::InfiniteDuration()) {
    arguments.Refuse("heartbeat-timeout",
                     "it cannot be off, since a regroup waits that long for a lost task");
  }
  RETURN_IF_ERROR(arguments.status());
  ASSIGN_OR_RETURN(options.credentials, ReadCredentials(arguments));
  ASSIGN_OR_RETURN(options.failover, ReadFailover(arguments, core.job, &spec, options.credentials));
  return options;
}

Command CoordinatorCommand() {
  return {{.name = "coordinator",
           .summary = "Run a job's coordinator",
           .flags = CoordinatorFlags(),
           .examples = "rollcall coordinator --cluster configs/localhost.json --state-dir state"},
          [](Arguments& arguments) -> absl::StatusOr<int> {
            SetLogName("coordinator");
            ASSIGN_OR_RETURN(const std::optional<ClusterSpec> spec, ReadSpec(arguments));
            if (!spec)
              return BadInput("there is no cluster spec: give --cluster FILE or set TF_CONFIG");
            ASSIGN_OR_RETURN(coordinator::ServeOptions options,
                             ReadCoordinatorOptions(arguments, *spec));
            if (options.failover) {
              ASSIGN_OR_RETURN(options.advertise,
                               ReadAdvertised(arguments, *spec, *options.failover));
              SetLogName("coordinator " + options.advertise.ToString());
            }
            return coordinator::Serve(options);
          }};
}

}  // namespace rollcall::cli
