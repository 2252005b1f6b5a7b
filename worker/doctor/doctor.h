// Checks of a machine's set-up. They change nothing, and each has a deadline.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <optional>
#include <string>
#include <vector>

namespace rollcall::doctor {

enum class Severity { kOk, kNote, kWarning, kError };

struct Finding {
  std::string check;
  Severity severity;
  std::string summary;
  std::string remedy;
};

using Findings = std::vector<Finding>;

struct Options {
  // Each is left out if empty.
  std::string python;
  std::string checkpoint_dir;
  bool collectives = false;
  // For each probe. Unset: its own default.
  std::optional<absl::Duration> timeout;
};

// BadInput if an option names something that is not there.
absl::StatusOr<Findings> ExamineMachine(const Options& options);

// "-" is standard input.
absl::StatusOr<Findings> ExamineLog(const std::string& path);

}  // namespace rollcall::doctor
