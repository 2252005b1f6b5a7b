#include "worker/agent/kept_sources.h"

#include <absl/time/time.h>
#include <sys/stat.h>

#include "common/log.h"
#include "common/status.h"
#include "worker/agent/command.h"

namespace rollcall::agent {
namespace {

// Other words may name files that the job itself writes, so only these count as its code.
bool IsCodeThatIsNotKept(const std::vector<std::string>& command, size_t index) {
  const std::string& word = command[index];
  if (IsDirectPython(command)) return word.ends_with(".py") && SkipsPythonsHooks(command);
  return word.ends_with(".sh") || (index == 0 && word.find('/') != std::string::npos);
}

bool WasModifiedAfter(const std::string& path, double unix_seconds) {
  struct stat info {};
  return stat(path.c_str(), &info) == 0 &&
         absl::TimeFromTimespec(info.st_mtim) > absl::UnixEpoch() + absl::Seconds(unix_seconds);
}

}  // namespace

absl::StatusOr<KeptSources> KeptSources::Create() {
  ASSIGN_OR_RETURN(Fd memory, MakeMemoryFile("rollcall-sources"));
  return KeptSources(std::move(memory));
}

void KeptSources::WarnOfChanges(const std::vector<std::string>& command, double launched) {
  for (size_t i = 0; i < command.size(); ++i) {
    if (!IsCodeThatIsNotKept(command, i) || !WasModifiedAfter(command[i], launched) ||
        !warned_of_.insert(command[i]).second)
      continue;
    Log(LogLevel::kWarning,
        command[i] +
            " was modified after the launch, and runs as it is now: only the files that a watched "
            "Python interpreter loads are kept");
  }
}

}  // namespace rollcall::agent
