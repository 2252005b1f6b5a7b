#include "cli/commands.h"

#include <cstdio>

#include "cli/launch/tether.h"
#include "cli/settings.h"
#include "common/log.h"
#include "common/status.h"
#include "common/text.h"

namespace rollcall::cli {

std::vector<Command> AllCommands() {
  std::vector<Command> commands = {
      RunCommand(),        WrapCommand(),        CoordinatorCommand(), WorkerCommand(),
      StatusCommand(),     EventsCommand(),      LogsCommand(),        RunsCommand(),
      ReportCommand(),     StacksCommand(),      StopCommand(),        RestartCommand(),
      DrainCommand(),      ResumeCommand(),      SpecCommand(),        DoctorCommand(),
      CheckpointCommand(), CredentialsCommand(), CompletionCommand()};
  for (Command& command : commands) {
    command.usage.flags.push_back({"config", "FILE", "A YAML file with flags as keys"});
  }
  return commands;
}

namespace {

std::string Overview(const std::vector<Command>& commands) {
  std::string text =
      "Rollcall keeps a multi-worker training job running, and says who failed and why.\n\n"
      "Usage: rollcall COMMAND [OPTIONS]\n\nCommands:\n";
  for (const Command& command : commands)
    text += fmt::format("  {:<13}{}\n", command.usage.name, command.usage.summary);
  return text +
         "\nExamples:\n"
         "  rollcall run --nproc 2 train.py      run your script, as torchrun would\n"
         "  rollcall wrap -- ./finetune.sh       run a command that starts torchrun itself\n"
         "  rollcall run --workers 2             train the reference job\n"
         "  rollcall status                      see how it is going\n"
         "  rollcall runs                        see how earlier runs went\n\n"
         "'rollcall COMMAND --help' lists a command's flags. Each is also a ROLLCALL_* variable.\n";
}

}  // namespace

absl::StatusOr<int> Execute(const std::vector<std::string>& words) {
  // It is for --hosts to start, and not for people.
  if (words == std::vector<std::string>{"tether"}) return RunTether();
  std::vector<Command> commands = AllCommands();
  if (words.empty() || words[0] == "--help" || words[0] == "-h" || words[0] == "help") {
    std::fputs(Overview(commands).c_str(), words.empty() ? stderr : stdout);
    return words.empty() ? kExitBadInput : kExitDone;
  }
  if (words[0] == "--version") {
    std::puts("rollcall " VERSION);
    return kExitDone;
  }
  std::vector<std::string> names;
  std::vector<std::string> keys;
  for (const Command& command : commands) {
    names.push_back(command.usage.name);
    for (const Flag& flag : command.usage.flags) keys.push_back(flag.name);
  }
  for (Command& command : commands) {
    if (command.usage.name != words[0]) continue;
    command.usage.name.insert(0, "rollcall ");
    ASSIGN_OR_RETURN(std::optional<Arguments> arguments,
                     command.parse(command.usage, {words.begin() + 1, words.end()}));
    if (!arguments) return kExitDone;
    RETURN_IF_ERROR(AddSettings(command.usage, keys, *arguments));
    if (arguments->Choice("log-format", {"text", "json"}) == "json") LogAsJson();
    return command.run(*arguments);
  }
  return BadInput("unknown command '{}'; the nearest is '{}'", words[0], Nearest(words[0], names));
}

}  // namespace rollcall::cli
