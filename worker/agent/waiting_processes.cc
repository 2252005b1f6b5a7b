#include "worker/agent/waiting_processes.h"

#include <absl/algorithm/container.h>
#include <sys/wait.h>

#include "common/status.h"

namespace rollcall::agent {

bool Overwrite(Environment& environment, const Environment& variables) {
  bool changed = false;
  for (const auto& [name, value] : variables)
    changed = std::exchange(environment[name], value) != value || changed;
  return changed;
}

WaitingProcesses::~WaitingProcesses() {
  for (std::unique_ptr<RankProcess>& process : processes_) {
    const pid_t keeper = process->keeper();
    process.reset();
    if (keeper != 0) waitpid(keeper, nullptr, 0);
  }
}

absl::Status WaitingProcesses::Start(const std::vector<std::string>& command,
                                     const Environment& environment, ForkServer* server) {
  ASSIGN_OR_RETURN(auto process,
                   RankProcess::Start(Launch{}, command, environment, {.prefix = prefix_}, server));
  processes_.push_back(std::move(process));
  return absl::OkStatus();
}

std::unique_ptr<RankProcess> WaitingProcesses::Take() {
  const auto found = absl::c_find_if(processes_, [](const auto& each) { return !each->exit(); });
  return Remove(found);
}

std::unique_ptr<RankProcess> WaitingProcesses::Remove(pid_t keeper) {
  return Remove(
      absl::c_find_if(processes_, [&](const auto& each) { return each->keeper() == keeper; }));
}

std::unique_ptr<RankProcess> WaitingProcesses::Remove(List::iterator found) {
  if (found == processes_.end()) return nullptr;
  std::unique_ptr<RankProcess> process = std::move(*found);
  processes_.erase(found);
  return process;
}

bool WaitingProcesses::Keeps(pid_t keeper) const {
  return absl::c_any_of(processes_, [&](const auto& each) { return each->keeper() == keeper; });
}

}  // namespace rollcall::agent
