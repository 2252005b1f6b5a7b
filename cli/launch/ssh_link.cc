#include "cli/launch/ssh_link.h"

#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>

#include "common/os/process.h"
#include "common/spec/address.h"
#include "common/status.h"
#include "common/text.h"

namespace rollcall::cli {
namespace {

constexpr size_t kMostPreambleBytes = 4096;
// A Farewell is one line.
constexpr size_t kLongestLine = 128 << 20;

std::vector<std::string> CommandFor(const ListedHost& host) {
  if (IsThisMachine(host)) return {OwnProgram(), "tether"};
  // A login for a command reads few start-up files, so its PATH lacks a virtual environment's
  // folder.
  const std::string script =
      fmt::format(R"(PATH={}:"$PATH:$HOME/.local/bin" exec rollcall tether)",
                  ShellWords({std::filesystem::path(OwnProgram()).parent_path()}));
  // Many hosts cannot share a terminal for their passwords.
  return {"ssh",
          "-T",
          "-o",
          "BatchMode=yes",
          "-o",
          "ConnectTimeout=20",
          "-o",
          "ServerAliveInterval=5",
          "-o",
          "ServerAliveCountMax=6",
          host.destination,
          ShellWords({"sh", "-c", script})};
}

void End(pid_t leader) {
  kill(-leader, SIGKILL);
  waitpid(leader, nullptr, 0);
}

}  // namespace

bool IsThisMachine(const ListedHost& host) {
  const std::string name = Lowercase(host.destination);
  return name == "localhost" || name == Lowercase(OwnHostName());
}

absl::StatusOr<std::unique_ptr<SshLink>> SshLink::Open(const ListedHost& host) {
  auto link = std::make_unique<SshLink>();
  std::array<Fd, 3> far_ends;
  const std::array<Fd*, 3> near_ends = {&link->input_, &link->streams_[0].fd,
                                        &link->streams_[1].fd};
  // A tether on this machine must stop its ranks in good order, as one behind ssh does.
  SpawnOptions options{.command = CommandFor(host),
                       .environment = CurrentEnvironment(),
                       .parent_death_signal = IsThisMachine(host) ? 0 : SIGKILL};
  for (int fd = 0; fd < 3; ++fd) {
    ASSIGN_OR_RETURN(std::tie(*near_ends.at(fd), far_ends.at(fd)), SocketPair(SOCK_STREAM));
    options.descriptors[fd] = far_ends.at(fd).get();
  }
  // A tether here gets its settings from its orders, as the others do.
  std::erase_if(options.environment, [](const auto& entry) {
    return entry.first.starts_with("ROLLCALL_") || entry.first == "SSH_CONNECTION";
  });
  ASSIGN_OR_RETURN(link->pid_, Spawn(options));
  return link;
}

SshLink::~SshLink() {
  if (heartbeat_ != 0) End(heartbeat_);
  if (pid_ != 0 && !status_) End(pid_);
}

void SshLink::Watch(std::vector<pollfd>& fds) const {
  for (const Stream& stream : streams_) fds.push_back({stream.fd.get(), POLLIN, 0});
}

void SshLink::Poll(OutputQueue& output, OutputQueue& errors) {
  int status = 0;
  const bool ended = !status_ && waitpid(pid_, &status, WNOHANG) == pid_;
  for (bool more = true; more;) {
    more = Relay(streams_[0], output);
    more = (Relay(streams_[1], errors) || more) && ended;
  }
  if (ended) status_ = WIFEXITED(status) ? WEXITSTATUS(status) : kBroken;
}

bool SshLink::Relay(Stream& stream, OutputQueue& queue) {
  std::array<char, 65536> block;
  const ssize_t size = recv(stream.fd.get(), block.data(), block.size(), MSG_DONTWAIT);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  std::string& text = stream.unfinished;
  const size_t searched = text.size();
  if (size > 0) text.append(block.data(), size);
  if (size <= 0) stream.fd.Reset();
  if (!text.empty() && (size <= 0 || text.size() > kLongestLine)) text += '\n';
  size_t start = 0;
  for (size_t end = text.find('\n', searched); end != std::string::npos;
       end = text.find('\n', start)) {
    OnLine(std::string_view(text).substr(start, end + 1 - start), queue);
    start = end + 1;
  }
  text.erase(0, start);
  return size > 0;
}

void SshLink::OnLine(std::string_view line, OutputQueue& queue) {
  // A login script may have left a line unfinished.
  const size_t mark = line.find(kTetherMark);
  const std::string_view message =
      mark == std::string_view::npos ? "" : Trim(line.substr(mark + kTetherMark.size()));
  tether::Line told = DecodeLine(message);
  if (!started()) {
    if (told.has_greeting()) greeting_ = told.greeting();
    if (!told.has_greeting() && preamble_.size() < kMostPreambleBytes) preamble_ += line;
  } else if (mark == 0 && told.has_farewell()) {
    farewell_ = std::move(*told.mutable_farewell());
  } else {
    queue.Write(line);
  }
}

absl::Status SshLink::Start(const tether::Orders& orders) {
  tether::Line line;
  *line.mutable_orders() = orders;
  // If this fails, the connection has broken, and its status will say so.
  WriteAll(input_.get(), EncodeLine(line), "").IgnoreError();
  // In a process of its own, the heartbeat goes on while Ctrl-Z holds this one.
  ASSIGN_OR_RETURN(heartbeat_,
                   Spawn({.command = {"/bin/sh", "-c", "while echo; do sleep 1; done 2>&-"},
                          .environment = CurrentEnvironment(),
                          .descriptors = {{1, input_.get()}},
                          .parent_death_signal = SIGKILL}));
  return absl::OkStatus();
}

void SshLink::Signal(int signal) const {
  const std::string line = fmt::format("{}\n", signal);
  send(input_.get(), line.data(), line.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace rollcall::cli
