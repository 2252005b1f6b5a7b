// The running commentary of the coordinator, the agents and the launcher, on standard error.
// Logging never blocks.
#pragma once

#include <string>
#include <string_view>

namespace rollcall {

enum class LogLevel { kInfo, kWarning, kError };

// Names this process in its log lines. Call it before starting threads.
void SetLogName(std::string name);

// One object to a line: time, level, source and message.
void LogAsJson();

void Log(LogLevel level, std::string_view message);

// Gives a slow reader a last few seconds.
void FlushLog();

}  // namespace rollcall
