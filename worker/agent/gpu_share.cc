#include "worker/agent/gpu_share.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "common/files.h"
#include "common/log.h"
#include "common/process.h"
#include "common/status.h"
#include "common/text.h"

namespace rollcall::agent {
namespace {

// Without persistence mode, the driver can take seconds for each GPU.
constexpr int kProbeSeconds = 60;

absl::StatusOr<int64_t> CountGpus() {
  ASSIGN_OR_RETURN(auto ends, SocketPair(SOCK_STREAM));
  ASSIGN_OR_RETURN(const pid_t probe, Spawn({.command = {SiblingProgram("rollcall-probe")},
                                             .environment = CurrentEnvironment(),
                                             .descriptors = {{STDOUT_FILENO, ends.second.get()}},
                                             .parent_death_signal = SIGKILL}));
  ends.second.Reset();
  pollfd readable{ends.first.get(), POLLIN, 0};
  if (TEMP_FAILURE_RETRY(poll(&readable, 1, kProbeSeconds * 1000)) <= 0) {
    // It may be stuck in the kernel, so it is not waited for.
    kill(probe, SIGKILL);
    return Failed("the CUDA driver did not answer in {} s", kProbeSeconds);
  }
  std::array<char, 32> answer{};
  const ssize_t size = read(ends.first.get(), answer.data(), answer.size() - 1);
  waitpid(probe, nullptr, 0);
  const std::optional<int64_t> count = ParseInteger(Split(answer.data(), '\n')[0]);
  if (size <= 0 || !count) return Failed("the CUDA driver crashed when it was asked");
  return *count;
}

}  // namespace

std::vector<std::string> VisibleGpus() {
  const absl::StatusOr<int64_t> count = CountGpus();
  if (!count.ok()) Log(LogLevel::kWarning, "cannot count the GPUs: " + Message(count.status()));
  const std::string visible = Variable("CUDA_VISIBLE_DEVICES");
  const std::vector<std::string_view> listed = Split(visible, ',');
  std::vector<std::string> gpus;
  for (size_t i = 0; i < static_cast<size_t>(count.value_or(0)); ++i) {
    gpus.push_back(!visible.empty() && i < listed.size() ? std::string(Trim(listed[i]))
                                                         : std::to_string(i));
  }
  return gpus;
}

std::vector<TaskName> TasksBeside(const ClusterSpec& spec, const TaskName& task) {
  const TaskSpec* own = spec.Find(task);
  if (own == nullptr) return {task};
  std::vector<TaskName> tasks;
  for (const TaskSpec& other : spec.tasks) {
    if (IsSameHost(other.address.host, own->address.host)) tasks.push_back(other.name);
  }
  return tasks;
}

std::vector<std::string> ShareOf(const std::vector<std::string>& gpus,
                                 const std::vector<TaskName>& tasks, const TaskName& task) {
  if (gpus.size() < tasks.size()) return gpus;
  const size_t index = std::find(tasks.begin(), tasks.end(), task) - tasks.begin();
  const auto boundary = [&](size_t i) {
    return gpus.begin() + static_cast<ptrdiff_t>(i * gpus.size() / tasks.size());
  };
  return {boundary(index), boundary(index + 1)};
}

}  // namespace rollcall::agent
