#include "common/log.h"

#include <absl/time/clock.h>
#include <fmt/core.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/output_queue.h"
#include "common/text.h"

namespace rollcall {
namespace {

std::string& Name() {
  static std::string name = "rollcall";
  return name;
}

bool as_json = false;

std::string Quoted(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : PlainText(text)) {
    quoted += c == '\n'               ? "\\n"
              : c == '\t'             ? "\\t"
              : c == '"' || c == '\\' ? std::string{'\\', c}
                                      : std::string(1, c);
  }
  return quoted + "\"";
}

OutputQueue& Queue() {
  static OutputQueue queue(STDERR_FILENO, 1 << 20);
  return queue;
}

}  // namespace

void SetLogName(std::string name) { Name() = std::move(name); }

void LogAsJson() { as_json = true; }

void Log(LogLevel level, std::string_view message) {
  if (as_json) {
    return Queue().Write(fmt::format(
        "{{\"time\": {:.3f}, \"level\": \"{}\", \"source\": {}, \"message\": {}}}\n", UnixSeconds(),
        level == LogLevel::kError     ? "error"
        : level == LogLevel::kWarning ? "warning"
                                      : "info",
        Quoted(Name()), Quoted(message)));
  }
  // A rank's progress bar may be standing on the terminal's current line.
  static const char* const clear_line = isatty(STDERR_FILENO) != 0 ? "\r\x1b[K" : "";
  const char* label = level == LogLevel::kError     ? "error: "
                      : level == LogLevel::kWarning ? "warning: "
                                                    : "";
  const std::string text = PlainText(message) + "\n";
  const size_t end = text.find('\n') + 1;
  Queue().Write(fmt::format("{}{} {}: {}{}{}", clear_line,
                            absl::FormatTime("%H:%M:%S", absl::Now(), absl::LocalTimeZone()),
                            Name(), label, text.substr(0, end), Indent(text.substr(end), "    ")));
}

void FlushLog() { Queue().Flush(absl::Seconds(5)); }

}  // namespace rollcall
