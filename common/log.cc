#include "common/log.h"

#include <absl/time/clock.h>
#include <fmt/core.h>
#include <unistd.h>

#include "common/output_queue.h"
#include "common/text.h"

namespace rollcall {
namespace {

std::string& Name() {
  static std::string name = "rollcall";
  return name;
}

OutputQueue& Queue() {
  static OutputQueue queue(STDERR_FILENO, 1 << 20);
  return queue;
}

}  // namespace

void SetLogName(std::string name) { Name() = std::move(name); }

void Log(LogLevel level, std::string_view message) {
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
