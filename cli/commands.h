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
};

Command RunCommand();
Command CoordinatorCommand();
Command WorkerCommand();
Command StatusCommand();
Command EventsCommand();
Command StacksCommand();
Command StopCommand();
Command DrainCommand();
Command ResumeCommand();
Command SpecCommand();
Command DoctorCommand();
Command CheckpointCommand();
Command CompletionCommand();

std::vector<Command> AllCommands();

}  // namespace rollcall::cli
