#include "worker/agent/rank_environment.h"

#include <absl/strings/str_join.h>
#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <thread>

#include "common/clock.h"
#include "common/os/signals.h"
#include "common/rpc/token.h"
#include "common/spec/address.h"
#include "common/spec/endpoint.h"
#include "common/text.h"
#include "worker/link/contact.h"

namespace rollcall::agent {
namespace {

bool Misleads(const std::string& name) {
  constexpr std::array kPrefixes = {"SLURM_NTASKS",
                                    "SLURM_NPROCS",
                                    "SLURM_PROCID",
                                    "SLURM_LOCALID",
                                    "SLURM_NODEID",
                                    "SLURM_GTIDS",
                                    "SLURM_STEP_NUM_TASKS",
                                    "SLURM_TASKS_PER_NODE",
                                    "SLURM_STEP_TASKS_PER_NODE",
                                    "PMI_",
                                    "PMIX_RANK",
                                    "OMPI_COMM_WORLD_",
                                    "MV2_COMM_WORLD_",
                                    "TORCHELASTIC_",
                                    "TF_CONFIG",
                                    "CLUSTER_SPEC",
                                    "JAX_COORDINATOR_",
                                    "ROLLCALL_RANK_",
                                    "ROLLCALL_STANDBY",
                                    "ROLLCALL_FORK_SERVER",
                                    "ROLLCALL_SEED",
                                    kProtectVariable,
                                    "ROLLCALL_INTERFACE",
                                    "ROLLCALL_NCCL_SOCKET_",
                                    "NOTIFY_SOCKET",
                                    "WATCHDOG_"};
  return std::any_of(kPrefixes.begin(), kPrefixes.end(),
                     [&](const char* prefix) { return name.starts_with(prefix); });
}

// Each rank is a task of TensorFlow's, and the first is the chief if the spec has one.
std::string TensorFlowConfig(const v1::Roster& roster, uint32_t rank) {
  std::vector<std::string> addresses;
  for (const v1::Roster::Entry& task : roster.tasks()) {
    for (int i = kSharedPorts; i < task.ports_size(); ++i) {
      addresses.push_back(fmt::format(
          R"("{}")", HostPort{task.host(), static_cast<int>(task.ports(i))}.ToString()));
    }
  }
  const uint32_t chiefs =
      roster.tasks(0).name().starts_with("worker") && !roster.spare_is_chief() ? 0 : 1;
  std::vector<std::string> jobs;
  if (chiefs > 0) jobs.push_back(fmt::format(R"("chief": [{}])", addresses[0]));
  if (addresses.size() > chiefs)
    jobs.push_back(fmt::format(R"("worker": [{}])",
                               fmt::join(addresses.begin() + chiefs, addresses.end(), ", ")));
  return fmt::format(R"({{"cluster": {{{}}}, "task": {{"type": "{}", "index": {}}}}})",
                     absl::StrJoin(jobs, ", "), rank < chiefs ? "chief" : "worker",
                     rank < chiefs ? 0 : rank - chiefs);
}

// Empty if the names take so long to look up that heartbeats would suffer.
Endpoint EndpointFor(const v1::Place& place) {
  static std::map<std::string, std::shared_future<Endpoint>> known;
  const auto [entry, fresh] = known.try_emplace(place.peer_host());
  if (fresh) {
    auto lookup = std::make_shared<std::packaged_task<Endpoint()>>([place] {
      return ChooseEndpoint(place.own_host(), place.peer_host()).value_or(Endpoint());
    });
    entry->second = lookup->get_future();
    QuietThread([lookup] { (*lookup)(); }).detach();
  }
  if (entry->second.wait_for(std::chrono::seconds(fresh ? 1 : 0)) != std::future_status::ready)
    return {};
  Endpoint endpoint = entry->second.get();
  if (endpoint.interface.empty()) known.erase(entry);
  return endpoint;
}

}  // namespace

Environment BaseEnvironment(Environment inherited, size_t ranks_on_host) {
  std::erase_if(inherited, [](const auto& entry) {
    return entry.first == kTokenVariable || Misleads(entry.first);
  });
  inherited.try_emplace("PYTHONUNBUFFERED", "1");
  // The second name tells the rank that the user has not chosen this.
  if (inherited.try_emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1").second)
    inherited["ROLLCALL_TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1";
  // A restarted rank then neither compiles nor tunes again, which could also change its results.
  for (const char* name : {"TORCHINDUCTOR_FX_GRAPH_CACHE", "TRITON_CACHE_AUTOTUNING"})
    inherited.try_emplace(name, "1");
  if (ranks_on_host > 1) inherited.try_emplace("OMP_NUM_THREADS", "1");
  std::string& path = inherited["PYTHONPATH"];
  path = SharedFile("python") + (path.empty() ? "" : ":" + path);
  inherited["ROLLCALL_PROGRAM"] = SiblingProgram("rollcall");
  return inherited;
}

void AddCheckpointVariables(const checkpoint::Folder& folder, Environment& environment) {
  if (!folder.path.empty()) environment[kCheckpointDirVariable] = folder.path;
  if (const std::string value = folder.resume_from.ToString(); !value.empty())
    environment[kResumeFromVariable] = value;
  environment[kCheckpointKeepVariable] = std::to_string(folder.keep);
  environment[kSchedulerKeyVariable] = std::to_string(folder.scheduler_key);
}

std::string HashSeedFor(uint64_t seed, const Environment& base) {
  const auto chosen = base.find(kHashSeedVariable);
  if (chosen != base.end() && !chosen->second.empty()) return chosen->second;
  // Zero would turn Python's randomization of hashes off.
  return std::to_string(std::max(static_cast<uint32_t>(seed), 1U));
}

Environment VersionVariables(const v1::ProgramVersion& version) {
  return {{"ROLLCALL_VERSION_GENERATION", std::to_string(std::max(version.first_generation(), 1U))},
          {"ROLLCALL_VERSION_SINCE", fmt::to_string(version.since())}};
}

Environment GenerationVariables(const v1::Assignment& assignment, const v1::Roster& roster,
                                const v1::Place& place, size_t rank_count,
                                LocalNumbering numbering) {
  Environment variables;
  const auto set = [&](std::initializer_list<const char*> names, const auto& value) {
    for (const char* name : names) variables[name] = fmt::to_string(value);
  };
  // A script that starts ranks of its own overwrites the usual names, and is known by that.
  set({"RANK", "ROLE_RANK", "ROLLCALL_OWN_RANK"}, place.rank());
  set({"WORLD_SIZE", "ROLE_WORLD_SIZE", "ROLLCALL_OWN_WORLD_SIZE"}, place.world_size());
  set({"LOCAL_RANK"}, numbering.first + place.local_rank());
  set({"LOCAL_WORLD_SIZE"}, numbering.size);
  // These count the task's own ranks even where the two above count those of the whole host.
  set({"ROLLCALL_RANK_IN_TASK"}, place.local_rank());
  set({"ROLLCALL_RANKS_IN_TASK"}, rank_count);
  set({"ROLLCALL_GENERATION"}, place.generation());
  set({"ROLLCALL_SEED"}, assignment.seed());
  set({kRunVariable}, assignment.run());
  set({"ROLLCALL_RUN_STARTED"}, assignment.run_started());
  set({"ROLLCALL_RANK_STARTED"}, UnixSeconds());
  if (roster.tasks().empty() || roster.tasks(0).ports_size() <= static_cast<int>(kSharedPorts))
    return variables;

  const v1::Roster::Entry& leader = roster.tasks(0);
  set({"MASTER_ADDR"}, leader.host());
  set({"MASTER_PORT"}, leader.ports(0));
  set({"GROUP_RANK", "NODE_RANK"}, assignment.task_index());
  set({"GROUP_WORLD_SIZE"}, assignment.task_count());
  set({"ROLE_NAME"}, "default");
  set({"TORCHELASTIC_RUN_ID"}, fmt::format("{:016x}", assignment.run()));
  set({"TORCHELASTIC_RESTART_COUNT"}, assignment.restarts());
  set({"TORCHELASTIC_MAX_RESTARTS"}, assignment.max_restarts());
  set({"JAX_COORDINATOR_ADDRESS"},
      HostPort{leader.host(), static_cast<int>(leader.ports(1))}.ToString());
  set({"JAX_NUM_PROCESSES"}, place.world_size());
  set({"JAX_PROCESS_ID"}, place.rank());
  if (roster.tasks_size() == static_cast<int>(assignment.task_count())) {
    // Linux starts no process with a variable of 128 KiB, and most commands do not need this one.
    constexpr size_t kMostBytes = (128 << 10) - 32;
    const std::string config = TensorFlowConfig(roster, place.rank());
    if (config.size() <= kMostBytes) set({"TF_CONFIG"}, config);
  }
  // Only the rank can tell whether its user has chosen, so these go under names of our own.
  const Endpoint endpoint = EndpointFor(place);
  if (endpoint.interface.empty()) return variables;
  set({"ROLLCALL_INTERFACE"}, endpoint.interface);
  if (place.peer_host().empty()) return variables;
  for (const auto& [name, value] : NcclSocketSettings(endpoint))
    variables["ROLLCALL_" + name] = value;
  return variables;
}

}  // namespace rollcall::agent
