// Building and passing on absl::Status.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

namespace rollcall {

// The exit statuses of every Rollcall program.
inline constexpr int kExitDone = 0;
inline constexpr int kExitFailed = 1;
inline constexpr int kExitBadInput = 2;
inline constexpr int kExitRequeue = 75;

// Something that the user gave is wrong. A program that ends with it exits with kExitBadInput.
template <typename... Args>
absl::Status BadInput(fmt::format_string<Args...> format, Args&&... args) {
  return absl::InvalidArgumentError(fmt::format(format, std::forward<Args>(args)...));
}

// Something in the world failed.
template <typename... Args>
absl::Status Failed(fmt::format_string<Args...> format, Args&&... args) {
  return absl::UnavailableError(fmt::format(format, std::forward<Args>(args)...));
}

// "cannot <action> <object>: <text of errno>". ENOENT gives a NotFound error.
absl::Status SystemError(std::string_view action, std::string_view object = "");

// The same error with "<context>: " in front. OK stays OK.
absl::Status InContext(std::string_view context, const absl::Status& status);

std::string Message(const absl::Status& status);
int ExitStatusFor(const absl::Status& status);

[[noreturn]] void InvariantFailed(const char* condition, const char* file, int line);

}  // namespace rollcall

// For our own invariants only. It is checked in every build.
#define INVARIANT(condition) \
  ((condition) ? void() : ::rollcall::InvariantFailed(#condition, __FILE__, __LINE__))

#define RETURN_IF_ERROR(expression)                                               \
  do {                                                                            \
    if (absl::Status returned_ = (expression); !returned_.ok()) return returned_; \
  } while (false)

#define ROLLCALL_PASTE_(a, b) a##b
#define ROLLCALL_PASTE(a, b) ROLLCALL_PASTE_(a, b)
#define ASSIGN_OR_RETURN(target, expression)                                                      \
  auto ROLLCALL_PASTE(result_, __LINE__) = (expression);                                          \
  if (!ROLLCALL_PASTE(result_, __LINE__).ok()) return ROLLCALL_PASTE(result_, __LINE__).status(); \
  target = *std::move(ROLLCALL_PASTE(result_, __LINE__))
