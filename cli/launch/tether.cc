#include "cli/launch/tether.h"

#include <absl/strings/escaping.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

#include "cli/commands.h"
#include "cli/launch/launcher.h"
#include "cli/launch/ssh_link.h"
#include "cli/recorded_job.h"
#include "common/clock.h"
#include "common/line_buffer.h"
#include "common/log.h"
#include "common/os/ports.h"
#include "common/os/process.h"
#include "common/os/say.h"
#include "common/spec/cluster_spec.h"
#include "common/status.h"
#include "common/text.h"

namespace rollcall::cli {
namespace {

// The launcher sends its orders once every host has answered.
constexpr absl::Duration kWaitForOrders = absl::Minutes(2);

class LineReader {
 public:
  explicit LineReader(Fd fd) : fd_(std::move(fd)) {}

  // Nothing at the end, or after `patience`. Time for which this process is suspended does not
  // count.
  std::optional<std::string> Next(absl::Duration patience) {
    const Instant start = Instant::Now();
    std::optional<std::string> line;
    for (AwakeClock clock(start); !(line = received_.Next());) {
      if (clock.Read(Instant::Now()) - start > patience) return std::nullopt;
      pollfd readable{fd_.get(), POLLIN, 0};
      if (poll(&readable, 1, 100) <= 0) continue;
      std::array<char, 65536> block{};
      const ssize_t size = read(fd_.get(), block.data(), block.size());
      if (size <= 0) return std::nullopt;
      received_.Append(std::string_view(block.data(), size));
    }
    return line;
  }

 private:
  Fd fd_;
  LineBuffer received_;
};

void Tell(const tether::Line& line) { SayPart(fmt::format("{}{}", kTetherMark, EncodeLine(line))); }

absl::StatusOr<tether::Line> MakeGreeting() {
  ASSIGN_OR_RETURN(const ReservedPort reserved, ReservePort(kDefaultCoordinatorPort));
  const std::string connection = Variable("SSH_CONNECTION");
  std::vector<std::string_view> fields = Split(connection, ' ');
  fields.resize(3);
  tether::Line line;
  tether::Greeting& greeting = *line.mutable_greeting();
  greeting.set_version(VERSION);
  greeting.set_host_name(OwnHostName());
  greeting.set_launcher_address(std::string(fields[0]));
  greeting.set_host_address(std::string(fields[2]));
  greeting.set_port(reserved.port);
  return line;
}

void SendRecord(const RecordedRun& run) {
  tether::Line line;
  tether::Farewell& farewell = *line.mutable_farewell();
  farewell.set_run(run.id);
  if (run.history) *farewell.mutable_history() = *run.history;
  if (run.command) *farewell.mutable_command() = *run.command;
  Tell(line);
}

absl::Status Prepare(const tether::Orders& orders) {
  if (chdir(orders.directory().c_str()) != 0) {
    return BadInput("{}: {}. Every host needs the job's folder at the same path", OwnHostName(),
                    Message(SystemError("enter", orders.directory())));
  }
  Environment environment;
  for (const auto& variable : orders.variables()) environment[variable.name()] = variable.value();
  environment["PWD"] = orders.directory();
  // The host's own programs stay within reach.
  if (environment.contains("PATH")) environment["PATH"] += ":" + Variable("PATH");
  for (const auto& [name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
  return absl::OkStatus();
}

std::atomic<bool> lost_launcher = false;

void PassSignalsOn(LineReader& input, absl::Duration silence) {
  while (const std::optional<std::string> line = input.Next(silence)) {
    if (const std::optional<int64_t> signal = ParseInteger(*line))
      kill(getpid(), static_cast<int>(*signal));
  }
  lost_launcher = true;
  Log(LogLevel::kWarning,
      OwnHostName() + " no longer hears the machine that started this job, and stops its share");
  kill(getpid(), SIGTERM);
}

}  // namespace

std::string EncodeLine(const tether::Line& line) {
  return absl::Base64Escape(line.SerializeAsString()) + "\n";
}

tether::Line DecodeLine(std::string_view text) {
  std::string bytes;
  tether::Line line;
  if (!absl::Base64Unescape(std::string(text), &bytes) || !line.ParseFromString(bytes)) return {};
  return line;
}

absl::StatusOr<int> RunTether() {
  if (isatty(STDIN_FILENO) != 0) return BadInput("this is for 'rollcall run --hosts' to start");
  // The job's processes must not inherit the launcher's lines.
  auto input = std::make_shared<LineReader>(Fd(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)));
  ASSIGN_OR_RETURN(const Fd nothing, OpenFile("/dev/null", O_RDONLY));
  dup2(nothing.get(), STDIN_FILENO);
  ASSIGN_OR_RETURN(const tether::Line greeting, MakeGreeting());
  Tell(greeting);
  const tether::Line line = DecodeLine(input->Next(kWaitForOrders).value_or(""));
  if (!line.has_orders()) return kExitRequeue;
  const tether::Orders& orders = line.orders();
  RETURN_IF_ERROR(Prepare(orders));

  // From here on, a signal waits until the share's own launcher reads it.
  RETURN_IF_ERROR(OpenLauncherSignals().status());
  QuietThread([input, silence = absl::Seconds(orders.silence_seconds())] {
    PassSignalsOn(*input, silence);
  }).detach();
  const double started = UnixSeconds();
  absl::StatusOr<int> status = Execute({orders.words().begin(), orders.words().end()});
  if (!status.ok()) return InContext(OwnHostName(), status.status());
  // If the launcher lives and the connection heals, it will dial this host again.
  if (lost_launcher && *status == kExitRequeue) return SshLink::kBroken;
  if (orders.recorded_job().empty()) return status;
  const absl::StatusOr<RecordedRun> run = FindRun("last", orders.recorded_job());
  if (run.ok() && run->history && run->history->written() >= started) SendRecord(*run);
  return status;
}

}  // namespace rollcall::cli
