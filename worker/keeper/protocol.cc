#include "worker/keeper/protocol.h"

#include <absl/strings/str_join.h>
#include <fmt/core.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "common/text.h"

namespace rollcall::keeper {

// A packet is a word and its fields, with a zero byte between them.
void Send(int fd, const Packet& message) {
  std::vector<std::string> fields;
  if (const auto* label = std::get_if<Label>(&message)) {
    fields = {"label",
              label->prefix,
              label->log_path,
              label->record_path,
              std::to_string(label->record_bytes),
              label->heading,
              label->shown[0] ? "1" : "0",
              label->shown[1] ? "1" : "0",
              absl::StrJoin(label->cpus, ","),
              label->terminal ? "1" : "0"};
  } else if (const auto* signal = std::get_if<SendSignal>(&message)) {
    fields = {"signal", std::to_string(signal->signal)};
  } else if (const auto* started = std::get_if<Started>(&message)) {
    fields = {"started", std::to_string(started->pid)};
  } else if (const auto* end = std::get_if<Ended>(&message)) {
    fields = {"ended", std::to_string(end->status), std::to_string(end->signal),
              end->out_of_memory ? "1" : "0", PlainText(end->last_output)};
  }
  const std::string packet = absl::StrJoin(fields, absl::string_view("\0", 1));
  send(fd, packet.data(), packet.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

std::optional<Packet> Receive(int fd) {
  std::array<char, 65536> packet;
  const ssize_t size = recv(fd, packet.data(), packet.size(), MSG_DONTWAIT);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
  // A peer that went with packets unread causes one reset, ahead of the packets that it sent.
  if (size < 0 && errno == ECONNRESET) return Receive(fd);
  if (size <= 0) return Closed{};
  std::vector<std::string_view> fields = Split({packet.data(), static_cast<size_t>(size)}, '\0');
  fields.resize(10);
  const auto number = [&](int i) { return static_cast<int>(ParseInteger(fields[i]).value_or(0)); };
  if (fields[0] == "label") {
    Label label{.prefix = std::string(fields[1]),
                .log_path = std::string(fields[2]),
                .record_path = std::string(fields[3]),
                .record_bytes = static_cast<size_t>(number(4)),
                .heading = std::string(fields[5]),
                .shown = {number(6) != 0, number(7) != 0},
                .terminal = number(9) != 0};
    for (const std::string_view word : Split(fields[8], ',')) {
      if (const auto cpu = ParseInteger(word)) label.cpus.push_back(static_cast<int>(*cpu));
    }
    return label;
  }
  if (fields[0] == "signal") return SendSignal{number(1)};
  if (fields[0] == "forked") return Forked{number(1)};
  if (fields[0] == "started") return Started{number(1)};
  if (fields[0] == "ended")
    return Ended{number(1), number(2), number(3) != 0, std::string(fields[4])};
  return Closed{};
}

}  // namespace rollcall::keeper
