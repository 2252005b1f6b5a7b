// The subcommands of `rollcall`.
#pragma once

#include <absl/status/statusor.h>

#include <functional>

#include "common/flags.h"

namespace rollcall::cli {

struct Command {
  Usage usage;
  // Gives the exit status.
  std::function<absl::StatusOr<int>(Arguments&)> run;
  std::function<absl::StatusOr<std::optional<Arguments>>(const Usage&, std::vector<std::string>)>
      parse = ParseArguments;
};

Command RunCommand();
Command WrapCommand();
Command CoordinatorCommand();
Command WorkerCommand();
Command StatusCommand();
Command EventsCommand();
Command LogsCommand();
Command RunsCommand();
Command ReportCommand();
Command StacksCommand();
Command StopCommand();
Command RestartCommand();
Command DrainCommand();
Command ResumeCommand();
Command SpecCommand();
Command DoctorCommand();
Command CheckpointCommand();
Command CredentialsCommand();
Command CompletionCommand();

std::vector<Command> AllCommands();

// Carries out the words that follow `rollcall`, and gives the exit status.
absl::StatusOr<int> Execute(const std::vector<std::string>& words);

}  // namespace rollcall::cli
