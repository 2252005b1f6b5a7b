#include "cli/launch/fleet.h"

#include <absl/algorithm/container.h>
#include <unistd.h>

#include <csignal>

#include "cli/launch/launcher.h"
#include "common/log.h"
#include "common/os/process.h"
#include "common/status.h"
#include "common/text.h"

namespace rollcall::cli {
namespace {

constexpr size_t kQueueBytes = 64 << 20;
constexpr int kTickMilliseconds = 50;
constexpr absl::Duration kWaitForGreetings = absl::Minutes(1);
constexpr absl::Duration kRedialEvery = absl::Seconds(3);
// Once the coordinator has gone, a host that is still running has missed the end of the job.
constexpr absl::Duration kTimeToFollow = absl::Seconds(3);
constexpr absl::Duration kOutputGrace = absl::Seconds(30);

absl::Status Explain(const ListedHost& host, const SshLink& link, std::string_view consequence) {
  const std::string& name = host.destination;
  const std::string said(Trim(PlainText(link.preamble())));
  const auto has = [&](std::string_view part) { return said.find(part) != std::string::npos; };
  std::string remedy =
      fmt::format("'ssh {} rollcall --version' must work with no question asked", name);
  if (has("Permission denied ("))
    remedy = fmt::format("Rollcall cannot ask for a password; run: ssh-copy-id {}", name);
  if (has("Host key verification failed"))
    remedy = fmt::format("Check the host's key once; run: ssh {} true", name);
  if (link.status() == 127 || has("unknown command 'tether'"))
    remedy =
        fmt::format("Install this release of Rollcall there, at {} or on its PATH", OwnProgram());
  return Failed(
      "cannot start on {}, so {}. {}\n{}", name, consequence, remedy,
      Trim(link.status() ? said
                         : said + "\nIt did not answer within " + Describe(kWaitForGreetings)));
}

}  // namespace

Fleet::Fleet(const std::vector<ListedHost>& hosts, size_t spares, SignalReader signals)
    : signals_(std::move(signals)),
      output_(STDOUT_FILENO, kQueueBytes),
      errors_(STDERR_FILENO, kQueueBytes) {
  for (const ListedHost& host : hosts)
    hosts_.push_back({.listed = host, .spare = hosts_.size() + spares >= hosts.size()});
}

void Fleet::Wait() {
  std::vector<pollfd> fds = {{signals_.fd(), POLLIN, 0}};
  for (const Host& host : hosts_) {
    if (host.link) host.link->Watch(fds);
  }
  poll(fds.data(), fds.size(), kTickMilliseconds);
  for (Host& host : hosts_) {
    if (host.link) host.link->Poll(output_, errors_);
  }
  while (const std::optional<Signal> signal = signals_.Next()) {
    if (signal->number != SIGCHLD) Forward(signal->number);
  }
}

void Fleet::Forward(int signal) {
  ending_ = ending_ || (signal != SIGUSR1 && signal != SIGUSR2);
  for (const Host& host : hosts_) {
    if (host.link && host.link->started()) host.link->Signal(signal);
  }
}

absl::StatusOr<std::vector<tether::Greeting>> Fleet::Connect() {
  for (Host& host : hosts_) {
    ASSIGN_OR_RETURN(host.link, SshLink::Open(host.listed));
  }
  const Instant start = Instant::Now();
  for (AwakeClock clock(start); !ending_; Wait()) {
    const bool late = clock.Read(Instant::Now()) - start > kWaitForGreetings;
    std::vector<tether::Greeting> greetings;
    for (Host& host : hosts_) {
      if (host.spare && host.link && host.link->status()) {
        Log(LogLevel::kWarning,
            Message(Explain(host.listed, *host.link, "the job begins without that spare")));
        host.link.reset();
      }
      const std::optional<tether::Greeting> greeting =
          host.link ? host.link->greeting() : std::nullopt;
      if (host.spare && (!greeting || greeting->version() == VERSION)) {
        greetings.push_back(greeting.value_or(tether::Greeting()));
        continue;
      }
      if (host.link->status() || (late && !greeting))
        return Explain(host.listed, *host.link, "nothing was started");
      if (greeting && greeting->version() != VERSION) {
        return Failed("{} has Rollcall {:.100}, and this machine has {}; install the same on both",
                      host.listed.destination, greeting->version(), VERSION);
      }
      if (greeting) greetings.push_back(*greeting);
    }
    if (greetings.size() == hosts_.size()) return greetings;
  }
  return absl::CancelledError("stopped before every host had answered");
}

absl::Status Fleet::Tend(Host& host, const tether::Orders& orders) {
  if (!host.link) {
    if (host.status || ending_ || Instant::Now() - host.lost < kRedialEvery)
      return absl::OkStatus();
    ASSIGN_OR_RETURN(host.link, SshLink::Open(host.listed));
  }
  SshLink& link = *host.link;
  if (!link.status() && (link.started() || !ending_))
    return !link.started() && link.greeting() ? link.Start(orders) : absl::OkStatus();
  if (link.farewell()) farewells_.push_back(*link.farewell());
  if (link.started() && link.status() != SshLink::kBroken) {
    host.status = link.status();
  } else if (link.started()) {
    Log(LogLevel::kWarning, fmt::format("lost the connection to {}{}", host.listed.destination,
                                        ending_ ? "" : "; dialling it again"));
  }
  host.lost = Instant::Now();
  host.link.reset();
  return absl::OkStatus();
}

absl::StatusOr<int> Fleet::Run(const std::vector<tether::Orders>& orders,
                               const std::vector<size_t>& leaders) {
  std::optional<Instant> stop_rest_at;
  bool stopped_rest = false;
  do {
    Wait();
    for (size_t i = 0; i < hosts_.size(); ++i) RETURN_IF_ERROR(Tend(hosts_[i], orders[i]));
    const bool refused = absl::c_any_of(
        hosts_, [](const Host& host) { return host.status == kExitBadInput && !host.spare; });
    const auto gone = [&](size_t leader) { return hosts_[leader].status.has_value(); };
    const auto done = [&](size_t leader) { return hosts_[leader].status == kExitDone; };
    if (!stop_rest_at &&
        (refused || absl::c_all_of(leaders, gone) || absl::c_any_of(leaders, done))) {
      ending_ = true;
      stop_rest_at = Instant::Now() + (refused ? absl::ZeroDuration() : kTimeToFollow);
    }
    if (stop_rest_at && Instant::Now() >= *stop_rest_at && !std::exchange(stopped_rest, true))
      Forward(SIGTERM);
  } while (
      absl::c_any_of(hosts_, [](const Host& host) { return host.link && host.link->started(); }));
  output_.Flush(kOutputGrace);
  errors_.Flush(kOutputGrace);
  std::vector<int> statuses;
  statuses.reserve(hosts_.size());
  // A spare's failure may concern only that spare, so only its success counts.
  for (const Host& host : hosts_) {
    if (!host.spare || host.status == kExitDone)
      statuses.push_back(host.status.value_or(kExitRequeue));
  }
  return JobExitStatus(statuses);
}

}  // namespace rollcall::cli
